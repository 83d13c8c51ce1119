"""The benchmark cases, their peers and the `numkern` command."""
