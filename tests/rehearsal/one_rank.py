"""`python -m rehearsal.one_rank JOB [key=value ...]`: a step as rank 0 of a fake cluster, beside its plan."""

import json
import sys

from rehearsal.stage import GPU

# isort: split
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast.api.check.values import build_report
from outlast.data.sampling.batches import Batch
from outlast.job.loader import read_job
from outlast.training.optim.optimizer import Optimizer
from outlast.training.parallel.strategies import parallelize
from outlast.training.planning.execution import ExecutionPlan
from outlast.training.setup import learner_for
from outlast.workers.model_set_up import plan_job

if __name__ == "__main__":
    given, device = read_job(sys.argv[1], sys.argv[2:]), torch.device("cuda", 0)
    GPU.__exit__(None, None, None)  # Planning needs no GPU, and is quicker without it.
    machine, plan = build_report(given, 0, gpu_bytes=80 * 10**9)["machine"], plan_job(given)
    GPU.__enter__()
    job, execution, ranks = plan.job, ExecutionPlan.load(machine), machine["ranks"]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    strategy = parallelize(job.model_spec, plan.tokenizer, "bf16", device, 0, ranks, execution.sharding, draws=False)
    optimizer = Optimizer(strategy.weights, job.train, device)
    learner = learner_for(job, plan.tokenizer, strategy, execution, device)
    learner.step(1, Batch.of(plan.data.train, range(job.train.batch_size)), optimizer, 1e-4)
    traffic = {f"{kind} {str(dtype)[6:]}": size for (kind, dtype), size in GPU.traffic.items()}
    print(json.dumps({"machine": machine, "peak": GPU.peak, "traffic": traffic, "parameters": plan.sizes.parameters}))
