"""Trains recipes on robot episodes. The `train` command is the way in, and `load_policy` the way out."""

import lazy_loader

# The names are those of `__init__.pyi`. The command can then answer Ctrl-C before its slow imports begin.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
