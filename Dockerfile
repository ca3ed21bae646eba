# An image for compute.image. BASE needs apt, and Python 3.11 or later as python3, with pip and its headers.
ARG BASE=python:3.12-slim
FROM ${BASE}

# The compiler builds our CPU kernels, and Triton's launchers. Its version is the one that BASE's system has.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# A pod uses kubectl to start evals, and to learn why its predecessor was killed.
# The builder sets TARGETARCH. A default here would override it, and put an x86 program in an ARM image.
ARG TARGETARCH
ARG KUBECTL=https://dl.k8s.io/release/v1.34.0
# hadolint ignore=DL3020
ADD --chmod=755 ${KUBECTL}/bin/linux/${TARGETARCH}/kubectl /usr/local/bin/kubectl

# The libraries are the versions that outlast is tested with, unless BASE brings a torch of its own to keep.
ARG EXTRAS=datasets,liger,qlora
WORKDIR /opt/outlast
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN if python3 -c "import torch" 2>/dev/null; then : > constraints.txt; fi \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

# GKE mounts the driver's libraries and nvidia-smi here, and leaves it to the image to look for them.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /tmp
