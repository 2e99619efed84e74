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
from deployments.placement import least_gpus_per_node, reservation
from deployments.router import NearestFirst
from deployments.scaling import by_backlog
from engines.families import open_family
from engines.lineup import DEFAULT_MODEL, Lineup
from engines.machine import local_gpu
from engines.settings import Scaling, Settings

_UNANSWERED = 4096
"""Requests that Serve's proxy holds while no Ingress can take them, and that one takes on only to refuse them."""
_DRAIN_SECONDS = {Ingress: 3600, Features: 3600, Encoder: 120, Decoder: 120}
"""After this a replica that is stopping is killed. A stage's calls are then retried."""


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

    seats = lineup.seats
    gpus_per_node = lineup.default.gpus_per_node or (least_gpus_per_node() if ray.is_initialized() else 1)

    def deployment(kind: type, model: str, max_ongoing: int, margin: int = 0) -> Deployment:
        settings, stage = lineup.models[model], kind.__name__
        scaling: Scaling = getattr(settings, stage.lower())
        # Ray would give every replica one thread, which is too few where a network runs on the CPU.
        threads = min(cpus, 16) if settings.device == "cpu" and kind in (Encoder, Decoder) else 1
        if kind is Decoder and settings.precision == "int8":  # Its kernels are too short to share well.
            threads = max(1, threads // 2)
        gpus, most_on_a_node, environment = reservation(
            stage, settings.gpus_of(scaling), seats.get((stage.lower(), model)), gpus_per_node
        )
        # The stages share the cores, so an idle thread must sleep instead of spinning.
        environment |= REPLICA_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "1000"}
        autoscaling = scaling.model_dump(include=Scaling.model_fields.keys() - {"gpu"})
        autoscaling |= {"look_back_period_s": 10, "metrics_interval_s": 2}
        options: dict[str, Any] = {"max_queued_requests": _UNANSWERED}
        if kind is not Ingress:
            autoscaling["policy"] = {"policy_function": by_backlog}
            router = {"request_router_class": NearestFirst, "request_router_kwargs": {"margin": margin}}
            options = {"request_router_config": router}
        if most_on_a_node:
            options["max_replicas_per_node"] = most_on_a_node
        actor = {"num_cpus": 0.1, "num_gpus": gpus, "runtime_env": {"env_vars": environment}}
        if kind is Ingress:
            actor["resources"] = settings.ingress.resources
        return serve.deployment(
            name=deployment_name(stage, model),
            max_ongoing_requests=max_ongoing,
            autoscaling_config=autoscaling,
            ray_actor_options=actor,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=_DRAIN_SECONDS[kind],
            logging_config={"enable_access_log": False},
            **options,
        )(kind)

    def stages(model: str, settings: Settings) -> dict[str, Application]:
        windows = settings.windows_in_flight
        decoder = deployment(Decoder, model, windows, margin=windows).bind(settings)
        encoder = deployment(Encoder, model, settings.windows_of(settings.encoder), settings.encoder.batch_size)
        bound = {"Encoder": encoder.bind(settings, decoder), "Decoder": decoder}
        admitted = settings.limits.requests * settings.ingress.max_replicas
        features = deployment(Features, model, admitted).bind(settings, bound["Encoder"])
        sleepers = {stage: each for stage, each in bound.items() if not getattr(settings, stage.lower()).min_replicas}
        return {"Features": features, **sleepers}

    places = sum(settings.limits.requests for settings in lineup.models.values())
    graphs = {model: stages(model, settings) for model, settings in lineup.models.items()}
    return deployment(Ingress, DEFAULT_MODEL, places + _UNANSWERED).bind(lineup, abilities, graphs)
