from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any


@dataclass(frozen=True)
class WanConfig:
    """The sizes of a Wan transformer. The defaults are those of Wan 2.1 T2V-1.3B."""

    dim: int = 1536
    ffn_dim: int = 8960
    num_heads: int = 12
    num_layers: int = 30
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096
    image_dim: int | None = None
    """The width of CLIP features, for models that attend to them."""
    freq_dim: int = 256
    patch_size: tuple[int, int] = (2, 2)
    """(height, width) in latent pixels. A token never spans frames, as each has its own timestep."""
    eps: float = 1e-6
    prediction: str = "velocity"
    """What the head gives. With "clean" it gives the clean latents, from which the velocity is worked out,
    so a token may stand for more numbers than it could carry noise for."""
    position_grid: tuple[int, int] | None = None
    """The rows and columns of a learned embedding of each token's position in its frame."""
    first_frame_skip: bool = False
    """Whether each token of the first frame is added to those at its position in the later frames."""
    stem: tuple[int, ...] = ()
    """The widths of 3 x 3 convolutions that each latent frame goes through before it is cut into patches."""

    def __post_init__(self) -> None:
        if self.num_heads < 1 or self.dim % (2 * self.num_heads) or self.head_dim < 6:
            raise ValueError(
                f"dim = {self.dim} does not split into num_heads = {self.num_heads} heads of an even size "
                "of at least 6; change one of the two"
            )
        if self.prediction not in ("velocity", "clean"):
            raise ValueError(f"there is no prediction {self.prediction!r}; use velocity or clean")
        if self.freq_dim % 2:
            raise ValueError(f"freq_dim = {self.freq_dim} is odd; use an even number")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def additions(self) -> dict[str, Any]:
        """The settings in use that the published models lack, and that other programs cannot run."""
        names = ("prediction", "position_grid", "first_frame_skip", "stem")
        return {name: value for name in names if (value := getattr(self, name)) != getattr(WanConfig, name)}

    @staticmethod
    def preset(name: str, **changes: Any) -> "WanConfig":
        """The sizes of a published model, such as "wan2.1-t2v-1.3b", in any letter case."""
        if name.lower() not in PRESETS:
            raise ValueError(f"there is no preset {name!r}; use one of: {', '.join(PRESETS)}")
        return replace(PRESETS[name.lower()], **changes)

    def tokens(self, shape: tuple[int, int, int]) -> int:
        """How many tokens latents of (frames, height, width) make."""
        frames, height, width = shape
        return frames * (height // self.patch_size[0]) * (width // self.patch_size[1])

    def flops(self, shape: tuple[int, int, int], text_tokens: int = 512, image_tokens: int = 257) -> int:
        """The matrix products of one forward pass over one clip of (frames, height, width) latents.

        A multiply-add counts as two. A step of full training is three times this, recomputation aside.
        """
        dim, tokens, patch = self.dim, self.tokens(shape), self.patch_size[0] * self.patch_size[1]
        context = text_tokens + (image_tokens if self.image_dim else 0)
        block = tokens * (6 * dim + 2 * self.ffn_dim + 2 * tokens + 2 * context) + 2 * context * dim
        widths = self.in_channels, *self.stem
        ends = tokens * patch * (widths[-1] + self.out_channels)
        stem = tokens * patch * 9 * sum(inputs * outputs for inputs, outputs in pairwise(widths))
        embeddings = text_tokens * (self.text_dim + dim) + shape[0] * (self.freq_dim + 7 * dim)
        image = image_tokens * self.image_dim * (self.image_dim + dim) if self.image_dim else 0
        return 2 * (dim * (self.num_layers * block + ends + embeddings) + image + stem)


_14B = WanConfig(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40)

PRESETS = {
    "wan2.1-t2v-1.3b": WanConfig(),
    "wan2.1-t2v-14b": _14B,
    "wan2.1-i2v-14b": replace(_14B, in_channels=36, image_dim=1280),
    "wan2.2-ti2v-5b": WanConfig(dim=3072, ffn_dim=14336, num_heads=24, in_channels=48, out_channels=48),
    # A14B is two models of this shape: one for high noise levels and one for low.
    "wan2.2-t2v-a14b": _14B,
    "wan2.2-i2v-a14b": replace(_14B, in_channels=36),
}
