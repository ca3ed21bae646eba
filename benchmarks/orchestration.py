"""What running a loop of one's own costs under outlast and under Ray Train, on 2 ranks.

Both run the loop in orchestration_loops.py, as a new command each round, and rank 0 takes the times:

- start-up: from starting the command to the loop's first line. Ray's includes starting its cluster on this machine,
  as `TorchTrainer.fit` does by default; outlast's includes its set-up.
- report: the mean of reports with one metric and no checkpoint, back to back. outlast's includes `checkpoint_due`.
  Ray's take so long that it gets 3, against 20,000.
- save: the median time that a save of 512 MiB keeps the loop from going on, once the save before is complete. The
  state is the same on both ranks, as under DDP. For Ray, rank 0 writes it with `torch.save` and reports the folder with
  `CheckpointUploadMode.ASYNC`, which is the least that its interface needs. The first save, which also has to fault
  its buffers in, is shown apart. Ray's figure is mostly `torch.save`: saves.py has the peer that only copies.
- copy: the median time of copying 512 MiB into memory that has been used before, on rank 0's thread alone.
- recovery: from rank 0 killing itself to the loop's first line in the next attempt.

Ray contacts its usage server and cloud metadata addresses, so both contenders run in a network namespace with no route
out, which needs root. `orchestration.py local` measures only outlast, and needs neither.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import OUTLAST, Figures, alternate, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.namespaces import Network, why_not
from support.ray import isolated_environment

LOOPS = Path(__file__).with_name("orchestration_loops.py").absolute()


def outlast_command(folder: Path, params: dict) -> list[str]:
    job = {"entrypoint": f"{LOOPS}:under_outlast", "params": params, "compute": {"ranks": 2}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return [*OUTLAST, "run", str(folder / "job.yaml"), "--dir", str(folder / "run")]


def ray_command(folder: Path, params: dict) -> list[str]:
    return [sys.executable, str(LOOPS), json.dumps(params)]


def one_round(command: Callable[[Path, dict], list[str]], mebibytes: int, network: Network | None) -> Figures:
    with TemporaryDirectory(prefix="orchestration-") as name:
        folder = Path(name)
        argv = command(folder, {"folder": name, "mebibytes": mebibytes})
        environment = (network.environment if network else os.environ) | {"OMP_NUM_THREADS": "1"}
        began = time.time()
        done = subprocess.run(network.head.argv(*argv) if network else argv, env=environment, capture_output=True)
        if network:
            network.head.crash()
        if done.returncode:
            sys.exit(f"{(done.stdout + done.stderr).decode()[-3000:]}\n{argv} exited with {done.returncode}")
        times = json.loads((folder / "times.json").read_text())
    return {
        "start-up, s": times["first line"] - began,
        "report, ms": 1000 * times["report"],
        "first save, s": times["first save"],
        "save, s": times["save"],
        "save / copy": times["save"] / times["copy"],
        "recovery, s": times["restarted"] - times["killed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=["both", "local"], default="both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mebibytes", type=int, default=512)
    options = parser.parse_args()
    commands, network = {"outlast": outlast_command}, None
    with ExitStack() as stack:
        if options.mode == "both":
            if reason := why_not():
                sys.exit(f"Ray is only run with no route out, and {reason}.")
            home = Path(stack.enter_context(TemporaryDirectory(prefix="ray")))
            network = stack.enter_context(closing(Network(home, ["bench"], isolated_environment(home))))
            commands["Ray Train"] = ray_command
        contenders = {
            name: partial(one_round, command, options.mebibytes, network) for name, command in commands.items()
        }
        print_table("2 ranks", alternate(contenders, options.rounds))


if __name__ == "__main__":
    main()
