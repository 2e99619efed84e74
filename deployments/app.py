"""Builds the Serve application: one Ingress, and Features → Encoder → Decoder for each model."""

import os
from typing import Any

import ray
import torch
from ray import serve
from ray.serve import Application, Deployment

from deployments.decoder import Decoder
from deployments.encoder import Encoder
from deployments.features import Features
from deployments.hops import REPLICA_ENVIRONMENT
from deployments.ingress import Ingress
from deployments.names import deployment_name
from engines.families import open_family
from engines.lineup import DEFAULT_MODEL, Lineup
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
    lineup = Lineup.resolve(args, gpu=local_gpu() if has_gpu else None, cpus=cpus)
    # A wrong model or a missing backend fails here, and the download happens once.
    abilities = {model: open_family(settings).abilities for model, settings in lineup.models.items()}

    def deployment(kind: type, model: str, max_ongoing: int) -> Deployment:
        settings = lineup.models[model]
        scaling: Scaling = getattr(settings, kind.__name__.lower())
        # Ray would give every replica one thread, which is too few where a network runs on the CPU.
        threads = min(cpus, 16) if settings.device == "cpu" and kind in (Encoder, Decoder) else 1
        if kind is Decoder and settings.precision == "int8":  # Its kernels are too short to share well.
            threads = max(1, threads // 2)
        # The stages share the cores, so an idle thread must sleep instead of spinning.
        environment = REPLICA_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "1000"}
        return serve.deployment(
            name=deployment_name(kind.__name__, model),
            max_ongoing_requests=max_ongoing,
            autoscaling_config=scaling.model_dump(include=Scaling.model_fields.keys() - {"gpu"}),
            ray_actor_options={
                "num_cpus": 0.1,
                "num_gpus": settings.gpus_of(scaling),
                "runtime_env": {"env_vars": environment},
            },
            health_check_period_s=2,
            logging_config={"enable_access_log": False},
        )(kind)

    def stages(model: str, settings: Settings) -> Application:
        decoder = deployment(Decoder, model, settings.windows_in_flight).bind(settings)
        encoder = deployment(Encoder, model, settings.windows_in_flight).bind(settings, decoder)
        return deployment(Features, model, _OPEN_REQUESTS).bind(settings, encoder)

    features = {model: stages(model, settings) for model, settings in lineup.models.items()}
    return deployment(Ingress, DEFAULT_MODEL, _OPEN_REQUESTS).bind(lineup, abilities, features)
