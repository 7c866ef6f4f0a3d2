"""The reader of manifests, for other tables that people type: CSV, TSV, JSON, JSON lines and parquet."""

from .formats.videos.cells import caption, text
from .formats.videos.table_row import TableRow
from .formats.videos.tables import columns_in, object_rows, read_rows

__all__ = ["TableRow", "caption", "columns_in", "object_rows", "read_rows", "text"]
