# Build from the checkout's root:
#   docker build -f cluster/Dockerfile --target cpu -t raykiln:0.1.0-cpu .
#   docker build -f cluster/Dockerfile --target cuda -t raykiln:0.1.0-cuda .
ARG CUDA_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu22.04

# MinIO's makers publish no current image, so the Compose stack takes conda-forge's build.
FROM mambaorg/micromamba:2 AS s3
RUN micromamba install --yes --name base --channel conda-forge minio-server minio-client \
    && micromamba clean --all --yes
USER root
RUN install -d -o "$MAMBA_USER" /data
USER $MAMBA_USER

FROM ${CUDA_IMAGE} AS toolkit

FROM python:3.11-slim-bookworm AS base
# g++ is for torch.compile and DeepSpeed's ops, wget for KubeRay's probes, rsync and ssh for Ray's cluster launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget rsync openssh-client procps libgl1 libxrender1 \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/raykiln
COPY constraints.txt ./
# Set it to PyTorch's index of CPU builds for an image that is several GB smaller.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md ./
COPY platform platform
RUN pip install --no-cache-dir -c constraints.txt '.[all]' 'mlflow[auth]' psycopg2-binary

# As in platform/raykiln/offline.py, for the Ray that KubeRay or the cluster launcher starts.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    MLFLOW_ENABLE_AI_GATEWAY=false \
    HF_UPDATE_DOWNLOAD_COUNTS=0 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_XET_TELEMETRY_ENABLED=0
RUN useradd --create-home --uid 1000 ray
USER 1000
ENV HOME=/home/ray
WORKDIR /home/ray
# With this file there, Ray does not ask the cloud metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .ray
CMD ["raykiln", "--help"]

# DeepSpeed builds its CUDA ops at their first use. The toolkit's major version must be torch's.
FROM base AS cuda
# Without these two, NCCL finds no InfiniBand or RoCE device, and takes TCP.
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
USER 1000
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV CUDA_HOME=/usr/local/cuda \
    PATH=/usr/local/cuda/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
