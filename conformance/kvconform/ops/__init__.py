"""What can be done to a manager. Importing a module registers its operations."""

from kvconform.ops import cache, clock, drafts, requests, serving, steps, store, transfers

__all__ = ["cache", "clock", "drafts", "requests", "serving", "steps", "store", "transfers"]
