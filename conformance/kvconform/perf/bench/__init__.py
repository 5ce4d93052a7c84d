"""`kvconform bench`: the host's time and memory, for several managers side by side."""
