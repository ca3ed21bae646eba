"""Everything that depends on the operating system. No other package reads /proc or /sys, or takes a file lock.

`files` has locks and fsync, `processes` finds and kills processes, `machine`, `memory` and `gpus` say what hardware
there is, and `scratch` makes temporary folders. `secrets` masks the environment's secrets. Nothing here imports torch.
"""
