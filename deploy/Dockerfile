# One image for Ray's head and its workers, with or without GPUs: torch brings CUDA's libraries.
# From the repository's root:
#
#     docker build --file deploy/Dockerfile --tag foredraft .

FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d AS base

FROM base AS build
RUN python -m venv /opt/foredraft
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/deploy/constraints.txt
WORKDIR /source
COPY deploy/constraints.txt deploy/
RUN /opt/foredraft/bin/pip install --requirement deploy/constraints.txt
COPY . .
RUN /opt/foredraft/bin/pip install . && /opt/foredraft/bin/pip check

FROM base
# Triton compiles a small launcher for each GPU kernel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
# Without that file in its home, a Ray head asks the metadata addresses of three clouds where it runs.
RUN groupadd --gid 10001 foredraft \
    && useradd --uid 10001 --gid 10001 --create-home foredraft \
    && install --directory --owner foredraft --group foredraft /cache \
    && echo '{}' > /home/foredraft/ray_bootstrap_config.yaml
COPY --from=build /opt/foredraft /opt/foredraft

# GKE mounts the GPU's driver at /usr/local/nvidia, and leaves it to the image to look there.
# The last three are explained in deploy/serve.yaml.
ENV PATH=/opt/foredraft/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_worker_niceness=0 \
    RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=268435456 \
    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0
USER 10001:10001
WORKDIR /home/foredraft
EXPOSE 8000 9000

# KubeRay replaces this with `ray start`.
CMD ["foredraft", "serve", "--host", "0.0.0.0"]
