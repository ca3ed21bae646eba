"""Running a task's processes on other machines.

Begin with `nodes.py`: each machine has an `Agent`, which takes orders from the supervisor's `Node` and sends back
reports. Under Ray, an actor carries those. Elsewhere they travel through the run folder (`mailbox.py`), between the
supervisor's `leader.py` and each other machine's `follower.py`.
"""
