"""For each op, its shape rule and its kernels with their preconditions."""
