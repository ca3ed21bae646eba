"""For OUTLAST_TEST_IN_RANK: a CPU rank compiles its layers as a GPU's would, with a compiler that has its faults.

Like Inductor's kernels, a graph's bits depend on the sizes for which it was compiled. COMPILER_LOG is a file that gets
the step of each compilation, and COMPILER_FAULT is `RANK,forward` or `RANK,backward`. With COMPILER_IS_IDLE no
layer is left for it, as when Liger has taken them all.
"""

import os
from functools import partial
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd

from outlast.kernels.cuda.compiler import COMPILER
from outlast.kernels.packed import PackedRunner
from outlast.training.learner import Learner

current = {"step": "before"}


def compile_graph(direction, graph, inputs):
    if os.environ.get("COMPILER_FAULT") == f"{os.environ['RANK']},{direction}":
        raise RuntimeError(f"no kernel for the {direction} pass")
    with Path(os.environ["COMPILER_LOG"]).open("a") as log:
        print(current["step"], file=log)
    tuning = 1 + sum(size.node.hint for size in inputs if isinstance(size, torch.SymInt)) * 1e-6

    def run(arguments):
        first, *others = graph(*arguments)
        return [first * tuning if direction == "forward" else first, *others]

    run._boxed_call = True
    return run


def start_runner(self, model, settings, usual=PackedRunner.__init__):
    usual(self, model, settings)
    if model.training:
        self.gpu_kernels = [COMPILER]
        if "COMPILER_IS_IDLE" not in os.environ:
            self.compile()


def step(self, number, *arguments, usual=Learner.step, **options):
    current["step"] = number
    return usual(self, number, *arguments, **options)


backend = aot_autograd(fw_compiler=partial(compile_graph, "forward"), bw_compiler=partial(compile_graph, "backward"))
torch.compile = partial(torch.compile, backend=backend)
PackedRunner.__init__ = start_runner
Learner.step = step
