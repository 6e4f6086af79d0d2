"""Building blocks that a backend swaps in: the same results, sooner."""
