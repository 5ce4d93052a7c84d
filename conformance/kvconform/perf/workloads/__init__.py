"""`kvconform simulate` and `kvconform sweep`: recorded traffic, replayed on a manager."""
