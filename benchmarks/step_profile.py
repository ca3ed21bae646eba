"""Where a step's time goes, for the workloads of training.py, in this process.

Each of our kernels and each of torch's operations is timed by torch's profiler, without what it calls. The last line
compares the step's matmuls with this machine's peak FLOP/s, which is the limit for any trainer.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from training_jobs import add_workloads, arguments, workload

from outlast.data.sampling.batches import Batch
from outlast.devices.hardware import DTYPES, available_memory, choose_precision, peak_flops
from outlast.job.loader import read_job
from outlast.kernels.cpu import native
from outlast.kernels.cpu.matmul_timing import fastest_matmuls
from outlast.training.optim.optimizer import Optimizer
from outlast.training.parallel.strategies import parallelize
from outlast.training.planning.execution import RankResources, choose_execution_plan
from outlast.training.planning.plan import plan_training
from outlast.training.setup import learner_for

CPU, STEPS, BUILT = torch.device("cpu"), 3, native.library


class Timed:
    def __init__(self, dtype: torch.dtype) -> None:
        self._library = BUILT(dtype)

    def __getattr__(self, name: str):
        return record_function(f"kernel: {name}")(getattr(self._library, name))


def show(name: str, settings: dict, overrides: list[str], precision: str) -> None:
    plan = plan_training(read_job(settings, overrides))
    job, data = plan.job, plan.data
    resources = RankResources(precision, on_gpu=False, ranks=1, local_ranks=1, free_bytes=available_memory(CPU))
    execution = choose_execution_plan(job, plan.sizes, plan.backend_choice, data.train.longest, resources)
    matmuls = fastest_matmuls(DTYPES[precision], plan.sizes.width)
    execution = replace(execution, matmuls=matmuls, activation_checkpointing=False)
    strategy = parallelize(job.model_spec, plan.tokenizer, precision, CPU, 0, 1)
    learner = learner_for(job, plan.tokenizer, strategy, execution, CPU)
    optimizer = Optimizer(strategy.weights, job.train, CPU)
    size = job.train.batch_size
    first, *batches = (Batch.of(data.train, data.indices(n * size, (n + 1) * size)) for n in range(STEPS))
    learner.step(0, first, optimizer, job.train.lr)
    with mock.patch.object(native, "library", Timed), profile(activities=[ProfilerActivity.CPU]) as profiled:
        began = time.perf_counter()
        for batch in batches:
            learner.step(1, batch, optimizer, job.train.lr)
        seconds = time.perf_counter() - began
    print(f"\n| {name}, {precision}, matmuls by {matmuls} | Share of a step |\n|---|---|")
    for event in sorted(profiled.key_averages(), key=lambda event: -event.self_cpu_time_total)[:12]:
        print(f"| {event.key} | {event.self_cpu_time_total / 1e6 / seconds:.1%} |")
    speed = sum(batch.tokens for batch in batches) / seconds
    limit = peak_flops(CPU, precision) / plan.sizes.flops_per_token
    print(f"\n{speed:,.0f} tokens/s, where an MFU of 100% would give {limit:,.0f}.")


def main() -> None:
    parser = arguments(__doc__)
    add_workloads(parser)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as model.lora.dora=true")
    options = parser.parse_args()
    precision = choose_precision(options.precision, CPU)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workload:
            show(name, workload(name, Path(scratch), precision, STEPS), options.set, precision)


if __name__ == "__main__":
    main()
