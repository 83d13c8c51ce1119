"""What the recurrent kernels of all devices share."""
