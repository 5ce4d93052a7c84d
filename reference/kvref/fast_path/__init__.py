"""The decode fast path, which can be left out: nothing else in kvref imports it.

Most steps of a server add one token to each of many requests, and need nothing but a new page now
and then. `KVCacheManager` does those with a few operations on arrays, which have a row for each
request. All else is left to the `PlainManager` that it derives from.
"""

from kvref.fast_path.granted import StepArrays
from kvref.fast_path.manager import KVCacheManager

__all__ = ["KVCacheManager", "StepArrays"]
