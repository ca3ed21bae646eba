"""`python -m rehearsal.one_rank JOB [key=value ...]`: a step as rank 0 of a fake cluster, beside its plan."""

import json
import sys

from rehearsal.stage import GPU

# isort: split
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast.api.check_report import build_report
from outlast.data.sampling.batches import Batch
from outlast.job.loader import read_job
from outlast.kernels.forward import Forward
from outlast.training.learner import Learner
from outlast.training.objectives import objective_of
from outlast.training.optim.optimizer import Optimizer
from outlast.training.parallel.strategies import parallelize
from outlast.training.planning.execution import ExecutionPlan
from outlast.training.planning.plan import plan_training

if __name__ == "__main__":
    given, device = read_job(sys.argv[1], sys.argv[2:]), torch.device("cuda", 0)
    GPU.__exit__(None, None, None)  # Planning needs no GPU, and is quicker without it.
    machine, plan = build_report(given, 0, gpu_bytes=80 * 10**9)["machine"], plan_training(given)
    GPU.__enter__()
    job, tuning, ranks = plan.job, ExecutionPlan.load(machine), machine["ranks"]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    layout = parallelize(job.model_spec, plan.tokenizer, "bf16", device, 0, ranks, tuning.sharding, draws=False)
    forward = Forward(layout.model, "bf16", tuning.kernels, tuning.activation_checkpointing)
    optimizer = Optimizer(layout.weights, job.train, device)
    learner = Learner(layout, forward, objective_of(job), tuning, device, seed=0)
    learner.step(1, Batch.of(plan.data.train, range(job.train.batch_size)), optimizer, 1e-4)
    traffic = {f"{kind} {str(dtype)[6:]}": size for (kind, dtype), size in GPU.traffic.items()}
    print(json.dumps({"machine": machine, "peak": GPU.peak, "traffic": traffic, "parameters": plan.sizes.parameters}))
