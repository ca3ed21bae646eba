"""Describing a user's data, for `outlast init` and `outlast check`. Nothing here affects what a run trains on.

For `init`, begin with `guess.guess`, which takes a `survey` of a file and proposes its columns. For `check`, `report`
has the figures, and `overlap` finds held-out prompts that training also sees.
"""
