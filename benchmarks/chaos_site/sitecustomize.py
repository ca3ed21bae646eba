"""Loaded by every process of a chaos run, so that its storage can be made to fail."""

from support import faults

faults.install()
