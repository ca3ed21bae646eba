# The one job that the tests run under every launcher.
entrypoint: loop.py:main
checkpoint: {every: 1h}
evals:
  total: {type: python, function: loop.py:score}
compute:
  env: {FLAVOUR: plain $(text)}
  secrets: [PASSPHRASE]
