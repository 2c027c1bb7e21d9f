"""`python -m cubind` is the `cubind` command."""

from cubind._cli import main

main()
