"""Typed settings. Nothing here imports torch, so a mistake is reported at once."""

from .loading import load_config
from .schema import Config
from .section import Section

__all__ = ["Config", "Section", "load_config"]
