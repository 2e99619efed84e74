# Rayscribe with the torch engines. From the project's folder:
#
#   docker build -f cluster/Dockerfile -t rayscribe:0.1.0 .

FROM python:3.14-slim-trixie

# torch's wheels bring CUDA. Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 rayscribe
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

ARG TORCH=torch==2.16.0
RUN pip install --no-cache-dir "$TORCH"

# The same as rayVersion in rayservice.yaml.
ARG RAY_VERSION=2.61.0
WORKDIR /opt/rayscribe
COPY . .
RUN pip install --no-cache-dir "ray[serve]==$RAY_VERSION" "$TORCH" mpich ".[parallel]"

USER 1000
ENV HOME=/home/rayscribe

# Without this file Ray asks cloud metadata addresses where it runs.
RUN echo "{}" > /home/rayscribe/ray_bootstrap_config.yaml
ENV HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_AUTH_SKIP_METRICS=1 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=deployments.proxy.middleware \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=none \
    TRITON_CACHE_DIR=/home/rayscribe/.cache/triton

# Models, engines and compiled kernels are kept here. Mount a volume on it.
RUN mkdir /home/rayscribe/.cache
EXPOSE 8000

# KubeRay replaces this with `ray start`.
CMD ["python", "-m", "deployments.launch", "serve_config.yaml"]
