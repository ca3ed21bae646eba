name: trainer
entrypoint: trainer_loop.py:main
params: {steps: 60, lr: 3e-3}
checkpoint: {every: 10steps}
