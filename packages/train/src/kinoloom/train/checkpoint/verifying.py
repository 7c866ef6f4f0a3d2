"""Reads all of a checkpoint, to find damage before it is used."""

from ..checksums import verify_files
from .metadata import CheckpointMetadata, as_damage


def verified(checkpoint: CheckpointMetadata) -> CheckpointMetadata:
    """The checkpoint, which is refused if a file is not as it was written."""
    with as_damage(checkpoint.path):
        verify_files(checkpoint.path, checkpoint.files)
        if not checkpoint.files:
            from .tensors import TensorReader  # It imports torch.

            checkpoint.assets()
            TensorReader(checkpoint).verify_archives()
    return checkpoint
