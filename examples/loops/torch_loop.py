"""A plain torch loop under outlast: `outlast run examples/loops/torch_loop.yaml`. It fits a small net to a curve."""

import torch

import outlast


def build() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.GELU(), torch.nn.Dropout(0.05), torch.nn.Linear(64, 1))


def main(ctx: outlast.Context) -> None:
    model = torch.nn.parallel.DistributedDataParallel(build().to(ctx.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=ctx.params["lr"])
    state = {"model": model, "optimizer": optimizer}
    step = 0
    if ctx.checkpoint:
        ctx.checkpoint.load(state)
        step = ctx.checkpoint.step

    batches = torch.linspace(-3, 3, 1280).reshape(32, 40).T[..., None]
    steps = ctx.params["epochs"] * (len(batches) // ctx.world_size)
    ctx.start(steps)
    for _ in range(ctx.params["epochs"]):
        for batch in ctx.shard(batches, shuffle=True, drop_last=True):
            inputs = batch.to(ctx.device)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            due = ctx.checkpoint_due(step, last=step == steps)
            ctx.report(step, {"loss": loss}, checkpoint=state if due else None)


def score(checkpoint: outlast.Checkpoint, params: dict) -> dict:
    model = checkpoint.load({"model": build()})["model"].eval()
    inputs = torch.linspace(-3, 3, 101)[:, None]
    with torch.no_grad():
        return {"error": (model(inputs) - inputs.sin()).abs().mean()}
