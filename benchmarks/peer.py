"""A peer's process: `peer.py trl|loop|dpo|grpo JOB.json TUNING_AS_JSON`. It is set up as outlast sets up a rank."""

import gc
import json
import sys
from importlib import import_module
from pathlib import Path

PEERS = {"trl": "sft_peer", "loop": "loop_peer", "dpo": "dpo_peer", "grpo": "grpo_peer"}

if __name__ == "__main__":
    job_file, tuning = Path(sys.argv[2]), json.loads(sys.argv[3])
    gc.disable()
    peer = import_module(PEERS[sys.argv[1]])
    gc.freeze()
    gc.enable()
    if tuning["allocator"] != "stock":
        from outlast.devices.allocator import keep_freed_memory

        keep_freed_memory(of_any_size=tuning["allocator"] == "any")
    peer.train(json.loads(job_file.read_text()), job_file.parent, tuning)
