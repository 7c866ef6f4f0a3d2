"""The errors of a policy on held-out actions, beside those of holding still."""

from collections.abc import Sequence

import numpy as np

from kinoloom.data_io import Window

from ..data.embodiments import EmbodimentNormalizer, Embodiments, Float32
from ..recipes.base import Figure


def action_errors(
    windows: Sequence[Window], chunks: Sequence[Float32], embodiments: Embodiments
) -> dict[str, Figure]:
    """For each robot, the errors of holding still and of `chunks`, which are in the model's units."""
    figures = {}
    for name, normalizer in embodiments.named.items():
        errors = [
            _errors(window, chunk, normalizer)
            for window, chunk in zip(windows, chunks, strict=True)
            if window.source == name and normalizer.action_size
        ]
        if errors:
            of_policy, of_state, of_zeros = np.concatenate(errors).mean(0)
            suffix = f"_{name}" if name else ""
            figures[f"action_error{suffix}"] = Figure(
                float(of_policy.mean()), "The mean absolute error of held-out chunks, in the robot's units."
            )
            figures[f"action_error_hold_still{suffix}"] = Figure(
                float(np.minimum(of_state, of_zeros).mean()),
                "The error of holding still: each dimension at its state or at 0, whichever does better.",
            )
    return figures


def _errors(window: Window, chunk: Float32, normalizer: EmbodimentNormalizer) -> Float32:
    """[steps within the episode, 3, D]: the errors of the policy, of keeping the state, and of zeros."""
    assert window.actions is not None
    predicted, layout = normalizer.unnormalize_actions(chunk, window.state), normalizer.layout
    held = np.broadcast_to(layout.held(None if window.state is None else window.state[-1]), predicted.shape)
    errors = [layout.errors(guess, window.actions) for guess in (predicted, held)]
    return np.stack([*errors, np.abs(window.actions)], 1)[~window.padded["actions"]].astype(np.float32)
