"""A peer's process: `peer.py trl|loop|dpo|grpo JOB.json SETTINGS_AS_JSON`. It is set up as outlast sets up a rank."""

import gc
import json
import sys
from importlib import import_module
from pathlib import Path

PEERS = {"trl": "sft_peer", "loop": "loop_peer", "dpo": "dpo_peer", "grpo": "grpo_peer"}

if __name__ == "__main__":
    job_file = Path(sys.argv[2])
    peer_settings = json.loads(sys.argv[3])
    gc.disable()
    peer = import_module(PEERS[sys.argv[1]])
    gc.freeze()
    gc.enable()
    if peer_settings["allocator"] != "stock":
        from outlast.system.memory import keep_freed_memory

        keep_freed_memory(of_any_size=peer_settings["allocator"] == "any")
    peer.train(json.loads(job_file.read_text()), job_file.parent, peer_settings)
