"""What the three encoders share: loading through their libraries, quietly and with no tensor left out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .errors import AGAIN, WeightsError, some


@contextmanager
def quietly(logging: Any) -> Iterator[None]:
    """Every rank would print the bars and advice of diffusers or transformers, whose `logging` this is."""
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


def load_whole(kind: Any, path: Path, **options: Any) -> Any:
    """`from_pretrained` on a folder or a `state_dict`. By itself it would make up the missing weights."""
    if "state_dict" not in options:
        options |= {"use_safetensors": True, "local_files_only": True}
    model, report = kind.from_pretrained(path if path.is_dir() else None, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise WeightsError(f"{path} lacks {some(report['missing_keys'])}; {AGAIN}")
    return model.requires_grad_(False).eval()
