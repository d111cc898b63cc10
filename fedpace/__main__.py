"""The `fedpace` command, as `python -m fedpace`."""

from fedpace.cli import main

main()
