"""The numerical kernels behind jppv: arrays in, arrays out, one algorithm a file.

A kernel describes one point. `pointwise` maps it over batches and grids.
"""
