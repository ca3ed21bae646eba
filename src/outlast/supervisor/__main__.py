"""`python -m outlast.supervisor LAUNCHER ARGUMENT...`: a supervisor, or a node of one, that a launcher has started."""

import sys
from importlib import import_module

from outlast.launchers import LAUNCHERS
from outlast.supervisor import claim


def main(launcher: str, *arguments: str) -> int:
    return import_module(LAUNCHERS[launcher].module).main(arguments, claim)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
