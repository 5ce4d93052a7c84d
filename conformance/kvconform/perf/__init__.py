"""How fast a manager is, and how much of a workload it hits: `bench`, `simulate` and `sweep`."""
