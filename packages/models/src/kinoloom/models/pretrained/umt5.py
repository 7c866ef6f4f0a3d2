"""Wan's text encoder, through transformers."""

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..wan.layouts import renamed
from .errors import reading, using_extra
from .files import TensorFiles
from .loading import load_whole, quietly

_TO_OFFICIAL = (
    (r"^(shared|encoder\.embed_tokens)\.", "token_embedding."),
    (r"^encoder\.final_layer_norm\.", "norm."),
    (r"^encoder\.block\.", "blocks."),
    (r"\.layer\.0\.SelfAttention\.relative_attention_bias\.", ".pos_embedding.embedding."),
    (r"\.layer\.0\.SelfAttention\.", ".attn."),
    (r"\.layer\.0\.layer_norm\.", ".norm1."),
    (r"\.layer\.1\.layer_norm\.", ".norm2."),
    (r"\.layer\.1\.DenseReluDense\.wi_0\.", ".ffn.gate.0."),
    (r"\.layer\.1\.DenseReluDense\.wi_1\.", ".ffn.fc1."),
    (r"\.layer\.1\.DenseReluDense\.wo\.", ".ffn.fc2."),
)


class UMT5Encoder(nn.Module):
    """A `TextEncoder` of umT5, which cleans a prompt as Wan does and pads its rows with zeros."""

    length = 512

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        with using_extra():
            import ftfy
        self.model, self.tokenizer, self._fix = model, tokenizer, ftfy.fix_text
        self.width: int = model.config.d_model

    @classmethod
    def load(cls, path: Path, tokenizer: Path, dtype: torch.dtype) -> "UMT5Encoder":
        """From transformers' folder, or the official file."""
        with using_extra():
            from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel, logging
        with reading(tokenizer), quietly(logging):
            splitter = AutoTokenizer.from_pretrained(
                tokenizer, local_files_only=True, trust_remote_code=False
            )
        with reading(path), quietly(logging):
            if path.is_dir():
                return cls(load_whole(UMT5EncoderModel, path, dtype=dtype), splitter)
            stored = TensorFiles(path)
            config = UMT5Config(**_settings(stored.shapes))
            with torch.device("meta"):
                names = UMT5EncoderModel(config).state_dict()
                tensors = {name: stored[official_name(name)] for name in names}
            model = load_whole(UMT5EncoderModel, path, config=config, state_dict=tensors, dtype=dtype)
            return cls(model, splitter)

    def save(self, pipeline: Path) -> None:
        self.model.save_pretrained(pipeline / "text_encoder", max_shard_size="2GB")
        self.tokenizer.save_pretrained(pipeline / "tokenizer")

    @torch.no_grad()
    def encode(self, prompts: Sequence[str]) -> Tensor:
        """Each prompt goes through alone and unpadded, so its rows are the same in any batch."""
        device = self.model.device
        rows = torch.zeros(len(prompts), self.length, self.width, dtype=self.model.dtype, device=device)
        for number, prompt in enumerate(prompts):
            clean = " ".join(html.unescape(html.unescape(self._fix(prompt))).split())
            tokens = self.tokenizer(
                clean, max_length=self.length, truncation=True, return_tensors="pt"
            ).input_ids
            with torch.autocast(device.type, enabled=False):
                rows[number, : tokens.shape[1]] = self.model(tokens.to(device)).last_hidden_state[0]
        return rows


def _settings(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    vocabulary, width = shapes["token_embedding.weight"]
    buckets, heads = shapes["blocks.0.pos_embedding.embedding.weight"]
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shapes["blocks.0.attn.q.weight"][0] // heads,
        "d_ff": shapes["blocks.0.ffn.fc1.weight"][0],
        "num_heads": heads,
        "num_layers": sum(name.endswith(".attn.q.weight") for name in shapes),
        "relative_attention_num_buckets": buckets,
    }


def official_name(name: str) -> str:
    return renamed(name, _TO_OFFICIAL)
