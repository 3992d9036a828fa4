"""`python -m jppv`."""

from ._cli import main

main()
