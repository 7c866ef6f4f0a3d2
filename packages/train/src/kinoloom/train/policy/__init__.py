"""What every policy shares, whatever its model: windows, normalization, rollouts, export and serving."""

import lazy_loader

# The names are those of `__init__.pyi`. A policy's config can then be read without importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
