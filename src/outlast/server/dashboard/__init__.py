"""Runs in a browser: the page in `static/`, and the routes that feed it.

Begin with `routes.py`. A `Catalog` says which runs the caller may see, so the same routes serve one person's folder
(`local.py`) and a team's server. In the browser, begin with `static/app.js`.
"""
