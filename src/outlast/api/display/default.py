"""Choosing the display that suits where this process runs."""

import sys

from outlast.api.display.interface import Display


def default_display() -> Display:
    """Return a new display: a picture in a notebook, a redrawn panel on a terminal, and plain lines anywhere else."""
    if is_in_notebook():
        from outlast.api.display.notebook import NotebookDisplay

        return NotebookDisplay()
    from outlast.api.display.terminal import LineDisplay, TerminalDisplay

    return TerminalDisplay() if sys.stdout.isatty() else LineDisplay()


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, as it is under JupyterLab, VS Code and Colab."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
