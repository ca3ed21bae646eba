"""The old place of `models/export_writer.py`, until its callers have moved."""

import sys
from functools import partial

from outlast.api.models import export_writer

export_model = partial(export_writer.export_model, note=partial(print, file=sys.stderr))
