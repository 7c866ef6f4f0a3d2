"""Pictures and actions that users give as files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError

from ..errors import cause_of


def read_image(path: Path) -> NDArray[np.uint8]:
    """[H, W, 3] RGB, upright."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white rather than scale them.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        cause = cause_of(error)
        raise UsageError(f"{path} cannot be read as an image ({cause}); give a PNG or JPEG file") from None


def read_actions(path: Path) -> NDArray[np.float32]:
    """[steps, D], from a .npy file."""
    try:
        actions = np.asarray(np.load(path, mmap_mode="r"), np.float32)
        if not np.isfinite(actions).all():
            raise ValueError("it holds NaN or infinity")
    except (OSError, ValueError, TypeError, EOFError) as error:
        cause = cause_of(error)
        raise UsageError(f"{path} cannot be read as actions ({cause}); give a .npy file of numbers") from None
    return actions
