"""From the arguments and the results of a run to its verdict: selection, baselines and shards."""
