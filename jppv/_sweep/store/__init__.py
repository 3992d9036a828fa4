"""Zarr stores that resume."""
