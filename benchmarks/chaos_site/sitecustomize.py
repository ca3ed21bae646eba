"""Loaded by every process of a chaos run, so that its storage can be made to fail, and it to exit with 0."""

import os
import signal

from support import faults

faults.install()
signal.signal(signal.SIGURG, lambda *_: os._exit(0))
