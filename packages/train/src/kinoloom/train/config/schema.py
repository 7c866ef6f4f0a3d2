"""The settings that every recipe shares."""

import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import tomli_w
from pydantic import Field, create_model, field_validator, model_validator

from kinoloom.runtime.errors import UsageError

from .data import Cache, Data
from .limits import Count, CountOrZero, LearningRate, Names, Ranks, Seed, Steps, StepsOrZero, Weight
from .section import Section
from .versions import CONFIG_VERSION

if TYPE_CHECKING:
    from ..recipes.base import Recipe

_Decay = Annotated[float, Field(ge=0, lt=1)]


class Run(Section):
    dir: Path
    """The run folder; by default `runs/<name of the config>` in the working directory."""
    seed: Seed = 0
    """Decides the first weights, the order of the data and all noise."""


_FROM = "A run, a checkpoint, a policy's export or a LoRA file, whose weights a new run starts from."
_LORA_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_LORA_STEMS = ("pytorch_lora_weights", "adapter_model")
"""The names that diffusers and PEFT give the file in a folder."""
if TYPE_CHECKING:
    _HasFrom = Section
else:  # A class body cannot name a field `from`.
    _HasFrom = create_model(
        "_HasFrom", __base__=Section, **{"from": (Path | None, Field(default=None, description=_FROM))}
    )


class Train(_HasFrom):
    freeze: Names = ()
    """Parts of the model that stay fixed, by their dotted names, such as ["encoder"]."""
    steps: Steps = 1000
    """Optimizer steps in the whole run."""
    batch_size: Count = 32
    """Samples in a step, over all ranks."""
    accumulation: Count = 1
    """Each rank splits its part of a batch into this many micro-batches, to save memory."""
    precision: Literal["auto", "native", "float32", "bfloat16"] = "auto"
    """The precision of matrix products. "auto" is bfloat16 on a GPU, and "native" also on a CPU that has
    instructions for it, except when a policy acts. Weights and gradients stay float32."""
    fp8: bool = False
    """Train the blocks' linear layers with float8 products, through torchao. It needs bfloat16 around them,
    and a GPU of compute capability 8.9 or more. The CPU emulates it."""
    activation_checkpointing: float = Field(default=0.0, ge=0, le=1)
    """The share of blocks whose activations are computed again in the backward pass, to save memory."""
    keep_attention: bool = False
    """Recomputed blocks keep the output of their self-attention, which is small and slow to compute again."""
    compile: bool = False
    """Run each block through `torch.compile`, and on a GPU the VAE's encoder too."""
    max_minutes: float | None = Field(default=None, gt=0, le=10**7)
    """Save and stop after the step in which the command has run this long."""
    drop_non_finite: StepsOrZero = 0
    """How many steps in a row may be dropped for a loss or gradient that is not finite; one more stops the
    run."""

    @property
    def source(self) -> Path | None:
        """The value of `train.from`."""
        source: Path | None = getattr(self, "from")
        return source

    @property
    def lora_file(self) -> Path | None:
        """The file that `train.from` names, or names the folder of, if that is a LoRA."""
        if self.source is None:
            return None
        inside = [self.source / f"{stem}{suffix}" for stem in _LORA_STEMS for suffix in _LORA_SUFFIXES]
        files = (each for each in (self.source, *inside) if each.suffix.lower() in _LORA_SUFFIXES)
        return next(filter(Path.is_file, files), None)


class Optim(Section):
    kind: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """With "adamw" the weights decay directly; "adam" and "sgd" add the decay to the gradient. "muon" is Muon
    for the matrices and kernels of the blocks, and AdamW for the rest."""
    lr: LearningRate = 1e-4
    """The peak learning rate."""
    muon_lr: LearningRate = 1e-2
    """The peak learning rate of Muon's matrices. It follows the same schedule."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.95)
    """The decay of Adam's two moments."""
    momentum: _Decay = 0.9
    """The momentum of SGD."""
    weight_decay: Weight = 0.0
    """The weight decay of every parameter."""
    warmup_steps: StepsOrZero = 0
    """The rate rises linearly over these first steps."""
    warmup_epochs: StepsOrZero = 0
    """The rate rises linearly over these first epochs, in place of `warmup_steps`."""
    warmup_lr: LearningRate | None = None
    """A constant rate for the warm-up, in place of the rise."""
    decay_epochs: StepsOrZero = 0
    """After the warm-up, the rate is cut each time that this many epochs end; 0 for never."""
    decay_factor: float = Field(default=0.1, gt=0, le=1)
    """What each cut of `decay_epochs` multiplies the rate by."""
    cooldown: float = Field(default=0.0, ge=0, le=1)
    """The rate falls linearly towards 0 over this last share of the steps."""
    clip_norm: float = Field(default=1.0, ge=0, le=10**12)
    """The largest norm of the whole gradient; 0 for no limit."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_epochs:
            raise ValueError("warmup_steps and warmup_epochs are both set; set one to 0")
        return self


class EmaSettings(Section):
    decay: _Decay = 0.0
    """The decay of the weights' moving average, which evaluation, sampling and export use; 0 for none."""


class Checkpoint(Section):
    every: StepsOrZero = 500
    """Steps between checkpoints; 0 for only the one after the last step."""
    keep: CountOrZero = 0
    """How many of the newest checkpoints to keep; 0 for all. The one with the lowest held-out loss stays too,
    and any that the run once finished with."""
    asynchronous: bool = True
    """Train on while a checkpoint is written, from a copy in the machine's memory."""


class Parallel(Section):
    strategy: Literal["fsdp", "ddp"] = "fsdp"
    """With several ranks, "fsdp" shards the weights and optimizer among them and "ddp" copies them."""
    replicate: Ranks | None = None
    """Under FSDP, the number of replicas, each sharded over its part of the ranks. By default, one for
    each machine."""
    context: Ranks = 1
    """How many ranks share the tokens of each sample."""
    timeout_minutes: float = Field(default=30.0, gt=0, le=10_000)
    """How long ranks wait for one that hangs, before they name it and end the run."""
    single_rank: bool = False
    """Use the strategy even with one rank, to try a cluster's code path on one device."""

    def replicas(self, nodes: int) -> int:
        return self.replicate or nodes


class Log(Section):
    tensorboard: bool = False
    """Write the metrics to `tensorboard/` in the run folder too."""
    wandb: str | None = None
    """Send the metrics to this Weights & Biases project too."""
    profile_step: Steps | None = None
    """Profile this step on rank 0, and write `profile.txt` and `profile.json.gz` to the run folder."""


class PromptSettings(Section):
    instruction: str
    """What should happen in the video."""
    image: Path | None = None
    """The video's first frame, for a recipe that takes one."""
    goal: Path | None = None
    """The video's last frame, for a run with `flow.goal`."""


class Eval(Section):
    every: StepsOrZero = 100
    """Steps between held-out losses, besides those after the first and last step; 0 for only those."""
    clips: Count = 120
    """The most held-out clips to use."""
    videos: int = Field(default=8, ge=0, le=1000)
    """How many held-out clips to save and show."""
    videos_every: StepsOrZero | None = None
    """Steps between videos of those clips and of `eval.prompts`, which are also made before the first step
    and after the last. By default a quarter of the run; 0 for none."""
    unseen: bool = False
    """`train eval` scores all recordings that the weights were not trained on, apart from the run's own
    results, even in data that holds the run's own held-out episodes. `--data` sets it."""
    network: str | Path | None = None
    """A published image model, such as "facebook/dinov2-small", in whose features sampled videos are compared
    with the true ones: a name on the Hugging Face Hub, or a folder in transformers' layout."""
    prompts: dict[str, PromptSettings] = Field(default_factory=dict, max_length=1000)
    """A prompt of your own, to make a video for whenever the held-out clips get one."""

    @field_validator("prompts")
    @classmethod
    def _named_as_files(cls, prompts: dict[str, PromptSettings]) -> dict[str, PromptSettings]:
        for name in prompts:
            if not re.fullmatch(r"[\w-]{1,50}", name):
                raise ValueError(f"{name!r} cannot name a prompt; use at most 50 letters, digits, - and _")
        return prompts


class Config(Section):
    """A recipe extends this class with sections of its own, and says how to build itself."""

    model_keys: ClassVar[tuple[str, ...]] = ("recipe",)
    """The keys and sections that a checkpoint's weights depend on."""
    recipe_class: ClassVar[str]
    """Where `build` finds the recipe, as "module:Class". It is called with this config."""
    fill_function: ClassVar[str | None] = None
    """Where `train init` finds the function that fits a template to a dataset, as "module:function". It is
    called with a `data.filling.Filling` and this config."""
    parameters_of_version_1: ClassVar[dict[str, str]] = {}
    """For checkpoints and exports of format version 1: the present name of each part that had another."""

    version: int = CONFIG_VERSION
    """The version whose defaults fill the keys that are unset. A run keeps the one that it began with."""
    recipe: str
    run: Run
    data: Data = Data()
    cache: Cache = Field(default_factory=Cache)
    train: Train = Train()
    optim: Optim = Optim()
    ema: EmaSettings = EmaSettings()
    checkpoint: Checkpoint = Checkpoint()
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    log: Log = Log()

    @property
    def is_pretrained(self) -> bool:
        """Whether the model starts from weights that are worth sampling before any training."""
        return False

    def check_trained_as(self, trained: Self) -> None:
        """Raise `ValueError` for settings that ask of the weights what the `trained` config did not teach."""

    def require_trained_as(self, trained: Self) -> None:
        """`check_trained_as`, for weights that are about to be used."""
        try:
            self.check_trained_as(trained)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def build(self) -> "Recipe":
        """The recipe. Only now is torch imported, so a mistake in a config is reported at once."""
        recipe: Recipe = pkgutil.resolve_name(self.recipe_class)(self)
        return recipe

    def to_toml(self, *, without: str = "") -> str:
        """The config as TOML, less the section `without`."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude={without}, exclude_none=True))

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one table of dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
