"""Planning groups, the two engines, OOM halving and verdicts."""
