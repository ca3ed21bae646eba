# An image for compute.image. BASE needs Python 3.11 or later as python3, and apt. If it has torch, that one is kept.
ARG BASE=python:3.12-slim
FROM ${BASE}

# The compiler builds our CPU kernels, and Triton's launchers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# A pod makes a Job for each eval that has its own compute.
ARG TARGETARCH=amd64
ARG KUBECTL=v1.34.0
ADD --chmod=755 https://dl.k8s.io/release/${KUBECTL}/bin/linux/${TARGETARCH}/kubectl /usr/local/bin/kubectl

ARG EXTRAS=datasets,qlora
COPY pyproject.toml README.md LICENSE /opt/outlast/
COPY src /opt/outlast/src
RUN python3 -m pip install --no-cache-dir "/opt/outlast[${EXTRAS}]"
