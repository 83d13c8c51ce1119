"""The filters on the CPU. A task takes one tile through every stage while it is in the cache."""
