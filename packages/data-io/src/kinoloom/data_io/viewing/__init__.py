"""The page of `episodes view`: `server` speaks HTTP, `content` reads the dataset, and `page/` draws it."""
