"""What a run stores: the journal, and the files that it publishes."""
