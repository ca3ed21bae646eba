"""`outlast.host`: runs' models behind an OpenAI-compatible URL. Begin with `start.py`."""
