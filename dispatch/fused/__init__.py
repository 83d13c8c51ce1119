"""The ops that only fused functions run. Users can neither call them nor register kernels for them."""
