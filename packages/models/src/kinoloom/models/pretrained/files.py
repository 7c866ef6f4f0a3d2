"""Files of tensors, read and written a piece at a time. None of them can run code."""

import errno
import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import AGAIN, WeightsError, reading

_CHECKSUM = "kinoloom_sha256_v1"
"""The key, in a safetensors file's metadata, of the checksum of its tensors."""
_STEM = "diffusion_pytorch_model"
_SINGLE, _INDEX = f"{_STEM}.safetensors", f"{_STEM}.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class TensorFiles(Mapping[str, Tensor]):
    """A safetensors file, a model's folder of them, or a `torch.save` file. Tensors are read on demand."""

    def __init__(self, path: Path) -> None:
        self.files = _shards(path) if path.is_dir() else [path]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        """What the files hold besides tensors. Of a `torch.save` file, the type of each such entry."""
        self._locations: dict[str, Path | Tensor] = {}
        for file in self.files:
            with reading(file):
                if file.suffix.lower() == ".safetensors":
                    with safe_open(file, "pt") as shard:
                        shapes = {name: tuple(shard.get_slice(name).get_shape()) for name in shard.keys()}  # noqa: SIM118
                        self.metadata |= (metadata := shard.metadata() or {})
                        expected = metadata.get(_CHECKSUM)
                        if expected and expected != _checksum(
                            {name: shard.get_tensor(name) for name in shapes}
                        ):
                            raise ValueError("its tensors have changed since it was written")
                    self._locations |= dict.fromkeys(shapes, file)
                else:
                    content = _unpickled(file)
                    tensors = {name: each for name, each in content.items() if isinstance(each, Tensor)}
                    self.metadata |= {str(k): type(content[k]).__name__ for k in content.keys() - tensors}
                    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                    self._locations |= tensors
            self.shapes |= shapes

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(found := self._locations[name], Tensor):
            return found
        with reading(found), safe_open(found, "pt") as shard:  # Opened anew, so its pages go with the tensor.
            tensor: Tensor = shard.get_tensor(name)
            return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)


def _shards(folder: Path) -> list[Path]:
    if not (folder / _INDEX).exists():
        if not (folder / _SINGLE).exists():
            raise WeightsError(f"{folder} holds neither {_SINGLE} nor an index of shards; {AGAIN}")
        return [folder / _SINGLE]
    with reading(folder / _INDEX):
        names = sorted(set(dict(read_json(folder / _INDEX)["weight_map"]).values()))
        for name in names:
            if Path(name).name != name or not (folder / name).is_file():
                raise WeightsError(f"{folder / _INDEX} names {name}, which is not beside it; {AGAIN}")
    return [folder / name for name in names]


def _unpickled(file: Path) -> dict[str, Any]:
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, EOFError, IndexError):
        raise WeightsError(
            f"{file} is damaged, or holds more than tensors and could run code; "
            "download it again, or use a safetensors copy"
        ) from None
    content = dict(content)
    return dict(content.get("state_dict", content))


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, each in sorted(tensors.items()):
        digest.update(f"{name} {each.dtype} {list(each.shape)}".encode())
        digest.update(each.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    *,
    checksum: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file. With `checksum` it holds one of its tensors, which `TensorFiles` checks."""
    metadata = {"format": "pt", **(metadata or {})} | ({_CHECKSUM: _checksum(tensors)} if checksum else {})
    path.touch()
    usual = path.stat().st_mode  # safetensors would leave the file readable by its owner alone.
    try:
        save_file({name: each.contiguous() for name, each in tensors.items()}, path, metadata)
    except SafetensorError as error:  # It stands for a failed write too, such as to a full disk.
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]) if code else errno.EIO, str(error), str(path)) from None
    path.chmod(usual)
    if checksum:  # safetensors writes the metadata in a random order, and two exports would differ.
        with path.open("r+b") as file:
            header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
            text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":"), ensure_ascii=False)
            file.seek(8)
            file.write(text.encode().ljust(size))


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """One file, or shards and their index, under the names of both layouts. One shard is held at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    count, held, total = 1, 0, 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > shard_bytes:
            write_tensors(folder / str(count), shard)
            shard, count, held = {}, count + 1, 0
        shard[name], numbers[name] = tensor, count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    write_tensors(folder / (str(count) if count > 1 else _SINGLE), shard)
    if count > 1:
        files = {n: f"{_STEM}-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)}
        for number, file in files.items():
            (folder / str(number)).rename(folder / file)
        weight_map = {name: files[number] for name, number in numbers.items()}
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
