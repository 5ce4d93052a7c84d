"""The report of a run, and the views that are built from it alone."""
