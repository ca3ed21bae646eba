import sys

from outlast.supervisor.__main__ import main

sys.exit(main("slurm", *sys.argv[1:]))
