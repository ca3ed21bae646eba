"""`python -m outlast.supervisor LAUNCHER ARGUMENT...`: the entry point of a scheduler's job, on each of its nodes."""

import sys
from importlib import import_module

from outlast.launchers import LAUNCHERS
from outlast.supervisor import claim


def main(launcher: str, *arguments: str) -> int:
    """Call the `main` of the launcher's module with the arguments that it wrote, and return the exit status."""
    return import_module(LAUNCHERS[launcher].module).main(arguments, claim)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
