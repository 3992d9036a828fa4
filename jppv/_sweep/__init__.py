"""Grids, reductions and stores."""
