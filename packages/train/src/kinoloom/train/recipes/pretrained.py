"""What the recipes that read published weights share."""

from collections.abc import Iterator
from contextlib import contextmanager

from kinoloom.models.pretrained import WeightsError
from kinoloom.runtime.errors import UsageError


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise UsageError(str(error)) from None
