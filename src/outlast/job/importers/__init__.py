"""Turning other tools' job files into ours. They are read as data: nothing that they name is imported or run."""
