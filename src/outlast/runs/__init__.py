"""A run's folder: the journal that is its state, and the files that the journal publishes.

Begin with `journal/`. `layout` names every path in the folder, `manifest` describes a checkpoint's files, `lease` says
whether a supervisor is alive, and `ranking` picks the best checkpoint. `views/` reads a run for people, `maintenance/`
verifies and frees it, and `bundle/` moves a job's files to other machines. Nothing here imports torch.
"""
