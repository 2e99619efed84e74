"""What keeps Ray from reporting to anyone, listening more widely than it must, or writing uploads to disk."""

from collections.abc import Callable
from typing import Any

import ray
from grpc.aio._server import Server  # type: ignore[import-untyped]

SCREEN = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.middleware"}

ENVIRONMENT = SCREEN | {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_SKIP_METRICS": "1",  # Or Prometheus would need the token, with which one can run code.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # Or `ray start` would report that reports are off.
}
"""For Ray on any machine. The images set the same."""

ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Gives the node a loopback address, on Linux too."""

SYSTEM_CONFIG = {"automatic_object_spilling_enabled": False}
"""A full object store then overflows into files that have no name, so a crash leaves none."""

RUNTIME_ENV = {"worker_process_setup_hook": "deployments.privacy.listen_on_node_address"}


def listen_on_node_address() -> None:
    """Serve opens each replica's gRPC port on all interfaces, and has no setting for it. Callers use the node's."""

    def narrowed(add_port: Callable[..., int]) -> Callable[..., int]:
        def add(server: Server, address: str, *credentials: Any, **named: Any) -> int:
            if address == "[::]:0":
                host = ray.util.get_node_ip_address()
                address = f"[{host}]:0" if ":" in host else f"{host}:0"
            return add_port(server, address, *credentials, **named)

        return add

    for name in ("add_insecure_port", "add_secure_port"):
        setattr(Server, name, narrowed(getattr(Server, name)))
