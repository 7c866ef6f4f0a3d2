"""A compact policy: keypoints from each camera, and an MLP that proposes several chunks of actions."""

from .keypoints import PATCH, ConvEncoder, SpatialSoftmax
from .policy import Visuomotor, best_chunk, winner_takes_all

__all__ = ["PATCH", "ConvEncoder", "SpatialSoftmax", "Visuomotor", "best_chunk", "winner_takes_all"]
