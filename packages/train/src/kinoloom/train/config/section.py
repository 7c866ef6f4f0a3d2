from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from kinoloom.data_io.storage import is_remote


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_max_length=10_000, use_attribute_docstrings=True
    )
    _URL_KEYS: ClassVar[tuple[str, ...]] = ()
    """The paths that may be URLs."""
    _EMPTY_KEYS: ClassVar[tuple[str, ...]] = ()
    """The texts for which "" has a meaning."""

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError(f"cannot be {str(value).lower()}")
        if isinstance(value, str) and not value.strip() and (value or info.field_name not in cls._EMPTY_KEYS):
            raise ValueError("cannot be empty")
        if Path in (kind, *get_args(kind)) and is_remote(value) and info.field_name not in cls._URL_KEYS:
            raise ValueError("only a dataset may be a URL; give a local path")
        is_choice = any(get_origin(each) is Literal for each in (kind, *get_args(kind)))
        return value.strip().lower() if isinstance(value, str) and is_choice else value
