"""From raw RLBench demonstrations to keyframe packages."""

from .plan import Settings
from .run import Report, pack

__all__ = ["Report", "Settings", "pack"]
