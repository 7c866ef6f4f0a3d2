from dataclasses import dataclass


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

    def __post_init__(self) -> None:
        if self.num_heads < 1 or self.dim % (2 * self.num_heads) or self.head_dim < 6:
            raise ValueError(
                f"dim = {self.dim} does not split into num_heads = {self.num_heads} heads of an even size "
                "of at least 6; change one of the two"
            )
        if self.freq_dim % 2:
            raise ValueError(f"freq_dim = {self.freq_dim} is odd; use an even number")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads
