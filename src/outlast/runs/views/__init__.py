"""Read-only views of runs, which the commands, the server and the dashboard share.

Begin with `reader`. `status` and `events` turn a run's state into JSON and sentences, `index` and `listing` find and
list many runs, and `comparison` decides which score they can be ranked by.
"""
