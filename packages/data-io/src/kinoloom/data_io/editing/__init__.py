"""A dataset seen otherwise than its files have it, with nothing copied and no file changed."""

from .actions import executed_steps
from .columns import split_slice
from .stating import stated_facts
from .view import EditedDataset

__all__ = ["EditedDataset", "executed_steps", "split_slice", "stated_facts"]
