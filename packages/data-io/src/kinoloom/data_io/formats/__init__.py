"""The readers. A format is a module with `detect(path)` and `read(path)`, which gives a `Dataset`."""
