"""The server that a team shares, its client, and the dashboard. Only `Client` is public, through `outlast`.

A job comes from `client.py` to `http/routes.py`. `admission/` checks it, and `queue/` reserves its budget, starts it as
an ordinary `outlast run` when its turn comes, and charges for it at the end. `http/app.py` puts these parts together.
`dashboard/` shows runs in a browser, both on a team's server and on its own.
"""
