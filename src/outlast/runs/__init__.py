"""What a run stores: the journal, and the files that it publishes. Private: see `outlast` for the public names."""
