import argparse

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import is_vacant, require_writable
from kinoloom.runtime.terminal import say

from ..checkpoint.run_folder import RunFolder
from .settings import add_run, add_step, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_step(parser)
    parser.add_argument(
        "--out", type=path_only, required=True, metavar="PATH", help="a new folder, or for lora a new file"
    )
    parser.add_argument(
        "--to",
        type=str.lower,
        choices=("diffusers", "official", "lora", "policy"),
        help="a pipeline (the default), Wan's own layout, adapters for diffusers and ComfyUI, "
        "or (the default for a policy) a folder for load_policy and `train serve`",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of the weights (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    out, one_file = arguments.out, arguments.to == "lora"
    if one_file != (out.suffix == ".safetensors"):
        remedy = "is one file; end its name with" if one_file else "is a folder; choose a name without"
        raise UsageError(f"--out {out}: this export {remedy} .safetensors")
    if out.exists() if one_file else not is_vacant(out):
        raise UsageError(f"--out {out} exists; remove it, or choose another name")
    require_writable(out)
    checkpoint = RunFolder(config.run.dir).trained(config, arguments.step)
    import torch

    from ..checkpoint.tensors import read_weights

    weights = read_weights(checkpoint, ema=config.ema.decay > 0)
    recipe = config.build()
    recipe.exported = checkpoint
    recipe.export(checkpoint.assets(), weights, out, arguments.to, getattr(torch, arguments.dtype))
    say(f"wrote step {checkpoint.step} to {out}")
