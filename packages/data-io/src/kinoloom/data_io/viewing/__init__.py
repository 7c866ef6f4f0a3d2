"""The page of `episodes view`: `server` speaks HTTP, `content` reads the dataset, and `page/` draws it.

With `--edit`, `editor` takes the page's changes and `listfile` keeps the edit list.
"""
