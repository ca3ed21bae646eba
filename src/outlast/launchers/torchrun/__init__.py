"""The `platform` launcher, for when something else has started `outlast run` on every machine.

torchrun, Azure ML and SageMaker start it once for each rank, and Kubeflow once for each pod. Begin with `launcher.py`.
`places.py` reads the environment variables that these platforms set.
"""
