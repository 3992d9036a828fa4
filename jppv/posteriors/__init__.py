"""Posteriors that have no closed form: NumPyro models, and draws from any sampler."""
