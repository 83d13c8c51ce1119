"""Image filters: weighted sums, means, extremes and ranks of a sliding window, along any axes."""
