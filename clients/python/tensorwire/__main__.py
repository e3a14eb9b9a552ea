"""Makes `python -m tensorwire` run the `tensorwire` command."""

from ._cli import main

main()
