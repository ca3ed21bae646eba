"""Serving models behind OpenAI's chat and completions API. It needs the `service` extra.

`app.py` has the routes. A request's body (`bodies.py`) becomes an exchange (`chat.py`, `completions.py`), whose choices
are generated on the one thread that owns the engines (`engine_thread.py`), and sent by `reply.py`.
"""
