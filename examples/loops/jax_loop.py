"""A JAX loop with optax, its arrays sharded over a mesh: `outlast run examples/loops/jax_loop.yaml`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outlast


def loss_of(weights: dict, inputs: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(inputs @ weights["up"]) @ weights["down"] - jnp.sin(inputs)) ** 2)


def main(ctx: outlast.Context) -> None:
    mesh = Mesh(np.array(jax.devices()), ("model",))
    up, down, key = jax.random.split(jax.random.key(ctx.seed), 3)
    weights = {
        "up": jax.device_put(jax.random.normal(up, (1, 64)), NamedSharding(mesh, PartitionSpec(None, "model"))),
        "down": jax.device_put(jax.random.normal(down, (64, 1)) / 8, NamedSharding(mesh, PartitionSpec("model"))),
    }
    optimizer = optax.adamw(ctx.params["lr"])
    state, start = {"model": weights, "optimizer": optimizer.init(weights), "key": key}, 0
    if ctx.checkpoint:
        state, start = ctx.checkpoint.load(state), ctx.checkpoint.step

    @jax.jit
    def train_step(state: dict) -> tuple[dict, jax.Array]:
        key, draw = jax.random.split(state["key"])
        inputs = jax.random.uniform(draw, (32, 1), minval=-3, maxval=3)
        loss, gradients = jax.value_and_grad(loss_of)(state["model"], inputs)
        updates, moments = optimizer.update(gradients, state["optimizer"], state["model"])
        return {"model": optax.apply_updates(state["model"], updates), "optimizer": moments, "key": key}, loss

    steps = ctx.params["steps"]
    ctx.start(steps)
    for step in range(start + 1, steps + 1):
        state, loss = train_step(state)
        due = ctx.checkpoint_due(step, last=step == steps)
        ctx.report(step, {"loss": loss}, checkpoint=state if due else None)
