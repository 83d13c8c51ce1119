"""What it takes for users' `@njit` functions to call numkern."""
