entrypoint: jax_loop.py:main
params: {steps: 400, lr: 1e-2}
checkpoint: {every: 10%}
compute:
  ranks: 1   # one process drives all of a machine's devices
  env: {JAX_NUM_CPU_DEVICES: 4}   # a mesh to shard over, where there is no accelerator
