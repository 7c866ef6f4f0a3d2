"""The names and shapes that we expect of the official files, which no test can download.

DiffSynth-Studio knows each published file by an MD5 of its tensors' names and shapes. Those digests are the
reference here.
"""

import hashlib

import pytest
import torch
from diffusers import AutoencoderKLWan
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from kinoloom.models import WanConfig, WanTransformer
from kinoloom.models.pretrained import clip, umt5, vae


def digest(shapes):
    entries = [*shapes, *(f"{name}:{'_'.join(map(str, shape))}" for name, shape in shapes.items())]
    return hashlib.md5(",".join(sorted(entries)).encode()).hexdigest()


def shapes_of(model, rename=str):
    return {rename(name): tuple(each.shape) for name, each in model.state_dict().items()}


def layers(prefix, shapes):
    """A weight of each shape, and its bias."""
    return {
        f"{prefix}{name}.{kind}": shape[:length]
        for name, shape in shapes.items()
        for kind, length in (("weight", None), ("bias", 1))
    }


@pytest.fixture(autouse=True)
def on_meta():
    with torch.device("meta"):
        yield


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("wan2.1-t2v-14b", "aafcfd9672c3a2456dc46e1cb6e52c70"),
        ("wan2.2-i2v-a14b", "5b013604280dd715f8457c6ed6d6a626"),
        ("wan2.2-ti2v-5b", "1f5ab7703c6fc803fdded85ff040c316"),
    ],
)
def test_transformers(preset, published):
    assert digest(shapes_of(WanTransformer(WanConfig.preset(preset)))) == published


@pytest.mark.parametrize(
    ("first", "channels", "last", "published"),
    [
        ((96, 3), 16, 96, "ccc42284ea13e1ad04693284c7a09be6"),
        ((160, 12), 48, 256, "e1de6c02cdac79f8b739f4d3698cd216"),
    ],
)
def test_vaes(first, channels, last, published):
    shapes = {"encoder.conv1.weight": first, "conv2.weight": (channels,), "decoder.head.0.gamma": (last,)}
    model = AutoencoderKLWan(**vae._settings(shapes))
    assert len(model.config.latents_mean) == len(model.config.latents_std) == channels
    assert digest(shapes_of(model, lambda name: vae.official_name(name, model.config))) == published


def test_the_vaes_names_are_those_of_the_converter_in_diffusers():
    model = AutoencoderKLWan()
    names = convert_wan_vae_to_diffusers({vae.official_name(n, model.config): n for n in model.state_dict()})
    assert list(names) == list(names.values()) == list(model.state_dict())


def test_umt5():
    config = UMT5Config(vocab_size=256384, d_model=4096, d_ff=10240, num_layers=24, num_heads=64)
    shapes = shapes_of(UMT5EncoderModel(config), umt5.official_name)
    assert digest(shapes) == "9c8818c2cbea55eca56c7b447df170da"
    assert UMT5Config(**umt5._settings(shapes)).to_dict() == config.to_dict()


def test_clip():
    wide, narrow = 1280, 1024
    shapes = {
        "log_scale": (),
        "visual.cls_embedding": (1, 1, wide),
        "visual.pos_embedding": (1, 257, wide),
        "visual.head": (wide, narrow),
        "visual.patch_embedding.weight": (wide, 3, 14, 14),
    } | layers("visual.", {"pre_norm": (wide,), "post_norm": (wide,)})
    for number in range(32):
        block = {
            "norm1": (wide,),
            "attn.to_qkv": (3 * wide, wide),
            "attn.proj": (wide, wide),
            "norm2": (wide,),
        }
        block |= {"mlp.0": (4 * wide, wide), "mlp.2": (wide, 4 * wide)}
        shapes |= layers(f"visual.transformer.{number}.", block)
    tables = {
        "token_embedding": 250002,
        "type_embedding": 1,
        "pos_embedding": 514,
        "head.0": narrow,
        "head.2": narrow,
    }
    shapes |= {f"textual.{name}.weight": (rows, narrow) for name, rows in tables.items()}
    shapes |= layers("textual.", {"norm": (narrow,)})
    for number in range(24):
        block = {f"attn.{letter}": (narrow, narrow) for letter in "qkvo"} | {
            "norm1": (narrow,),
            "norm2": (narrow,),
        }
        block |= {"ffn.0": (4 * narrow, narrow), "ffn.2": (narrow, 4 * narrow)}
        shapes |= layers(f"textual.blocks.{number}.", block)
    assert digest(shapes) == "5941c53e207d62f20f9025686193c40b"

    config = CLIPVisionConfig(**clip._settings(shapes))
    assert (config.num_attention_heads, config.image_size) == (16, 224)
    tower = clip._tower({name: torch.empty(shape) for name, shape in shapes.items()})
    expected = shapes_of(
        CLIPVisionModel(config), lambda name: f"vision_model.{name.removeprefix('vision_model.')}"
    )
    assert {name: tuple(each.shape) for name, each in tower.items()} == expected
