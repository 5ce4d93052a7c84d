"""Random and exhaustive workloads, judged by the same engine as every case."""
