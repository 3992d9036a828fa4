"""From weighted draws to estimates of v(S), and from those to a `Decomposition`."""
