"""Reading and writing files, on a disk or in a bucket, so that crashes, outages and damage do no silent harm.

Begin with `store`, the one interface to a run's folder. `local_store` and `object_store` are its two backends, and
`retries` carries it through an outage. `hashed_files`, `envelope` and `streams` are the forms in which things are
stored. `cache` is this machine's cache of whatever can be made again.
"""
