"""The public functions, one for each command, and `Run`. `outlast/__init__.py` lists them all.

They return values and never print: progress goes to a `Display` that the caller may replace. Begin with `launch.py`,
which runs a job, and `run.py`, which is what a user does with the result.

A module that holds a public function imports torch only inside that function, so `outlast status` stays quick, and a
wrong argument is refused at once.
"""
