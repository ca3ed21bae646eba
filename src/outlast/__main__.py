"""`python -m outlast`, which is the `outlast` command."""

from outlast.cli.main import main

main()
