entrypoint: torch_loop.py:main
params: {epochs: 10, lr: 1e-2}
checkpoint: {every: 10%}
evals:
  curve: {type: python, function: torch_loop.py:score, every: 50%}
best: {metric: curve/error, mode: min}
