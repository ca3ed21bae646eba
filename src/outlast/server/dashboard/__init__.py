"""Runs in a browser: a static page, and the routes that feed it."""
