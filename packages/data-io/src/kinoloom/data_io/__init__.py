"""Robot episodes, whatever format they came in: read, write and sample them."""

import lazy_loader

# The names are those of `__init__.pyi`. A command then pays only for the modules that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
