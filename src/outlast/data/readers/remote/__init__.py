"""Data that must be copied into the cache before it is read: objects in `buckets`, and `hub_datasets`."""
