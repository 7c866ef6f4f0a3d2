"""Encoders of text and pictures that have no weights, in place of umT5 and CLIP."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
"""A run of letters and digits, or one character of the scripts that put no spaces between words."""
_TOKEN = re.compile(rf"({_WORD.pattern}|(?<!\w)-(?=\d))|(\S)")
"""A word or a number's minus, or else any other character."""

_POSITION_WEIGHT = 0.5
_GRID = 4


@dataclass(frozen=True)
class HashedTextEncoder:
    """A `TextEncoder` with no weights and no vocabulary: each word is a fixed pattern of signs.

    A model learns what the words of its training data mean, and nothing of any others. Case and
    punctuation are ignored. Words past `length` - 1 are added to the last row.
    """

    width: int = 64
    length: int = 16
    whole: bool = True
    """Without it, further words are cut off, and symbols, minus signs and vowel marks are ignored."""

    def encode(self, prompts: Sequence[str]) -> Tensor:
        return torch.stack([_embed(prompt, self.width, self.length, self.whole) for prompt in prompts])


@lru_cache(maxsize=4096)
def _embed(prompt: str, width: int, length: int, whole: bool) -> Tensor:
    text = unicodedata.normalize("NFKC", prompt).casefold()
    words = _tokens(text) if whole else _WORD.findall(text)[: length - 1]
    rows = torch.zeros(length, width)
    # As with umT5, an end token makes the empty prompt one real row.
    for position, word in enumerate([*words[: length - 1], "</s>"]):
        rows[position] = _signs(word, width) + _POSITION_WEIGHT * _signs(f"<{position}>", width)
    further = words[length - 1 :]
    for position, word in enumerate(further):  # In a sum, only a pattern of both tells the words' order.
        placed = _signs(word, width) + _POSITION_WEIGHT * _signs(f"{word}<{position}>", width)
        rows[-1] += placed / len(further) ** 0.5
    return rows


def _tokens(text: str) -> list[str]:
    """The words, and the symbols and marks that stand between them."""
    pairs = _TOKEN.findall(text)
    return [word or other for word, other in pairs if word or unicodedata.category(other)[0] in "MS"]


def _signs(token: str, width: int) -> Tensor:
    digest = bytearray(hashlib.shake_128(token.encode()).digest(width))
    return 2.0 * (torch.frombuffer(digest, dtype=torch.uint8) & 1) - 1


@dataclass(frozen=True)
class PatchImageEncoder:
    """An `ImageEncoder` with no weights, in place of CLIP: a token is a 16th of the picture."""

    width: int = 1280

    def encode(self, images: Tensor) -> Tensor:
        side = max(int((self.width / 3) ** 0.5), 1)
        small = F.adaptive_avg_pool2d(images.movedim(-1, 1) / 127.5 - 1, _GRID * side)
        patches: Tensor = rearrange(small, "b c (h p) (w q) -> b (h w) (p q c)", h=_GRID, w=_GRID)
        return F.pad(patches, (0, self.width - patches.shape[-1]))
