"""Conditional independence, and what it proves about the terms."""
