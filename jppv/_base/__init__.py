"""Errors, names, labels, limits and precision."""

VERSION = "0.2.0"
