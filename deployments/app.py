"""Builds the Serve application: Ingress → Features → Encoder → Decoder."""

import os
from typing import Any

import ray
import torch
from ray import serve
from ray.serve import Application

from deployments.decoder import Decoder
from deployments.encoder import Encoder
from deployments.features import Features
from deployments.hops import REPLICA_ENVIRONMENT
from deployments.ingress import Ingress
from engines.families import open_family
from engines.machine import local_gpu
from engines.settings import Scaling, Settings

_OPEN_REQUESTS = 1024
"""Requests that one Ingress or Features replica takes on. The limits on windows bound the real work."""


def build(args: dict[str, Any]) -> Application:
    """`args` are the settings that docs/configuration.md lists."""
    if ray.is_initialized():
        resources = ray.cluster_resources()
        has_gpu, cpus = "GPU" in resources, int(resources.get("CPU", 1))
    else:
        has_gpu, cpus = torch.cuda.is_available(), os.cpu_count() or 1
    settings = Settings.resolve(args, gpu=local_gpu() if has_gpu else None, cpus=cpus)
    open_family(settings)  # A wrong model or a missing backend fails here, and the download happens once.

    def bind(kind: type, scaling: Scaling, max_ongoing: int, *downstream: Application) -> Application:
        # Ray would give every replica one thread, which is too few where a network runs on the CPU.
        threads = min(cpus, 16) if settings.device == "cpu" and kind in (Encoder, Decoder) else 1
        if kind is Decoder and settings.precision == "int8":  # Its kernels are too short to share well.
            threads = max(1, threads // 2)
        # The stages share the cores, so an idle thread must sleep instead of spinning.
        environment = REPLICA_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "1000"}
        return serve.deployment(
            name=kind.__name__,
            max_ongoing_requests=max_ongoing,
            autoscaling_config=scaling.model_dump(include={"min_replicas", "max_replicas", "target_ongoing_requests"}),
            ray_actor_options={
                "num_cpus": 0.1,
                "num_gpus": settings.gpus_of(scaling),
                "runtime_env": {"env_vars": environment},
            },
            health_check_period_s=2,
            logging_config={"enable_access_log": False},
        )(kind).bind(settings, *downstream)

    decoder = bind(Decoder, settings.decoder, settings.windows_in_flight)
    encoder = bind(Encoder, settings.encoder, settings.windows_in_flight, decoder)
    features = bind(Features, settings.features, _OPEN_REQUESTS, encoder)
    return bind(Ingress, settings.ingress, _OPEN_REQUESTS, features)
