"""The loop that applies operations, and the helpers with which cases are written."""
