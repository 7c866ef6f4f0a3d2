"""The pretrained model that a config names, and digests that identify its files wherever they lie."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from kinoloom.data_io.storage.fingerprints import file_fingerprint
from kinoloom.models import WanConfig
from kinoloom.models.pretrained import Pretrained, TransformerWeights
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import locked, write_text

from ..pretrained import as_usage_errors
from .config import WanI2VConfig
from .sums import require_as_exported, sha256_of

_PARTS = {"vae": "VAE", "text": "text encoder", "image": "image encoder", "transformer": "transformer"}


class PretrainedSource:
    """Nothing is opened or fetched before it is needed. Use it within `as_usage_errors`."""

    def __init__(self, config: WanI2VConfig) -> None:
        self._config, self._settings = config, config.pretrained

    @cached_property
    def model(self) -> Pretrained:
        settings = self._settings
        if settings.path is None:
            assert settings.hub is not None
            return Pretrained.from_hub(settings.hub, settings.revision)
        if not settings.path.is_dir():
            raise UsageError(
                f"pretrained.path = {settings.path} is not a folder; name that of a Wan model. "
                "A name on the Hub goes in pretrained.hub, and a transformer's file in pretrained.transformer"
            )
        return Pretrained(settings.path)

    @cached_property
    def weights(self) -> TransformerWeights:
        settings, preset = self._settings, self._config.model.preset
        if self.model.has_experts != bool(settings.expert):
            if settings.expert:
                raise UsageError(f"{self.model.folder} holds one transformer; remove pretrained.expert")
            raise UsageError(
                f'{self.model.folder} holds two experts; set pretrained.expert to "high" or "low"'
            )
        if settings.transformer is None:
            return self.model.transformer(settings.expert)
        if not settings.transformer.exists():
            raise UsageError(
                f"pretrained.transformer = {settings.transformer} does not exist; check the path"
            )
        return TransformerWeights(settings.transformer, preset and WanConfig.preset(preset).num_heads)

    def require_found(self) -> None:
        """Open the model now, so that a wrong name shows before the data has been gone through."""
        if self._settings.has_encoders:
            with as_usage_errors():
                _ = self.model

    def require_sound(self) -> None:
        """Refuse files that `train export` wrote, and that have changed since."""
        for place in filter(None, (self._settings.path, self._settings.transformer)):
            require_as_exported(place, self._digest)

    def digest(self, part: str) -> str:
        files = self.weights.files if part == "transformer" else self.model.files(part)
        return hashlib.sha256("".join(sorted(map(self._digest, files))).encode()).hexdigest()

    def require_same(self, part: str, digest: str) -> None:
        if self.digest(part) != digest:
            place = self.weights.path if part == "transformer" else self.model.folder
            raise UsageError(
                f"{place} does not hold the {_PARTS[part]} that the run in {self._config.run.dir} began "
                "with; restore the pretrained settings (on the Hub, the revision), or choose another run.dir"
            )

    def _digest(self, file: Path) -> str:
        """The SHA-256 of a file, which is read once, by one rank, until it changes."""
        name = hashlib.sha256(file_fingerprint(file).encode(errors="replace")).hexdigest()
        note = self._config.cache.dir / "digests" / name
        with locked(note.with_suffix(".lock")):
            with suppress(FileNotFoundError):
                if len(known := note.read_text(errors="replace")) == 64:
                    return known
            digest = sha256_of(file)
            write_text(note, digest)
            return digest
