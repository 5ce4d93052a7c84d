"""A naive paged KV-cache manager."""

from .manager import OutOfPagesError, PagedCache

__all__ = ["OutOfPagesError", "PagedCache"]
__version__ = "0.1.0"
