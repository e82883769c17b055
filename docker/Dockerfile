# From the repository's root:
#   docker build --file docker/Dockerfile --target cpu  --tag raywake:0.1.0-cpu  .
#   docker build --file docker/Dockerfile --target cuda --tag raywake:0.1.0-cuda .
FROM python:3.11.13-slim-bookworm AS base
# Triton and torch.compile call the compilers at run time. KubeRay's probes use wget, and the cluster
# launcher uses ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray \
    && install --directory --owner ray /opt/raywake /home/ray/.ray
# The cluster launcher reads HOME from the image, to know where to put the token.
ENV HOME=/home/ray PATH=/opt/raywake/bin:$PATH RAY_USAGE_STATS_ENABLED=0
# By default Ray fails a job after 15 minutes of installing packages, and `raywake submit` allows 30.
ENV RAY_JOB_START_TIMEOUT_SECONDS=1900
# A login shell, such as KubeRay's or the launcher's, would reset the PATH.
RUN echo 'export PATH=/opt/raywake/bin:$PATH' > /etc/profile.d/raywake.sh
USER 1000
WORKDIR /home/ray
COPY --chown=ray . /tmp/checkout

# torch's default wheel for Linux brings CUDA, cuDNN, NCCL and Triton. The host supplies only the driver.
FROM base AS cuda
USER root
# NCCL loads these for InfiniBand and RoCE. Without them it falls back to TCP, and does not say so.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
USER 1000
# GKE mounts the driver under /usr/local/nvidia, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
RUN /tmp/checkout/docker/install /tmp/checkout /opt/raywake

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /tmp/checkout/docker/install /tmp/checkout /opt/raywake
