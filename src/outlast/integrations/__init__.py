"""Other libraries' loops under outlast. Private: see `outlast` for the public names."""
