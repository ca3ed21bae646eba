"""The web side of a team's server. Begin with `app.start_server`; `routes.py` has the API."""
