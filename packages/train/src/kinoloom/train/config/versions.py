"""A run keeps the defaults that it began with, so that a later release may change them.

A stored config spells out every key that its release had, and says its `version`. This table gives it the
keys that came later. The same values fill what a user's config leaves unset when it resumes that run.
"""

from typing import Any

CONFIG_VERSION = 2

_EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {
        "actions.architecture": "shared",
        "actions.relative": [],
        "data.keep_failed": True,
        "data.start_every": 1,
        "data.tabletop.quality": "compact",
        "eval.videos_every": 0,
        "flow.shift": 3.0,
        "sampling.shift": 3.0,
        "pretrained.vae_precision": "float32",
    },
}
"""For each version, the keys to which the next one gives another default, with the values that they had."""


def defaults_of(version: int) -> dict[str, Any]:
    """Where the defaults of that version differ from today's."""
    defaults: dict[str, Any] = {}
    for each in reversed(range(version, CONFIG_VERSION)):
        defaults |= _EARLIER_DEFAULTS[each]
    return defaults
