"""How the public functions show their progress: in a notebook, on a terminal, as plain lines, or as the caller likes.

Begin with `interface.py`. `default.py` chooses among `terminal.py` and `notebook.py`, and `following.py` feeds a
display from a run's folder.
"""

from outlast.api.display.default import default_display, is_in_notebook
from outlast.api.display.interface import Display, RunProgress

__all__ = ["Display", "RunProgress", "default_display", "is_in_notebook"]
