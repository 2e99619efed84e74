"""Runs `serve run` on a Ray cluster of its own that stays on this machine. `make serve` runs this module."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from deployments.config import BUILDER, read_config, read_lineup
from deployments.hops import PROXY_ENVIRONMENT
from engines.errors import ConfigError
from engines.families import open_family


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Keeps Ray on loopback and quiet.

    Ray asks cloud metadata addresses where it runs unless ~/ray_bootstrap_config.yaml exists. So it gets
    a temporary home with that file, and with links to everything in the real one.
    """
    with suppress(OSError):
        for kept in (".cache", ".ray", ".triton"):
            (Path.home() / kept).mkdir(exist_ok=True)
        # Ray reads its token through a link, but will not create one through it.
        with open(Path.home() / ".ray/auth_token", "x", opener=partial(os.open, mode=0o600)) as token:
            token.write(secrets.token_hex(32))
    with TemporaryDirectory(prefix="rayscribe-home-") as home:
        (marker := Path(home, "ray_bootstrap_config.yaml")).write_text("{}")
        for entry in Path.home().glob("*"):
            if entry.name != marker.name:
                Path(home, entry.name).symlink_to(entry)
        yield {**os.environ, "HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def serving(config: Path, log: Any = None, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Check the config, download the model, start the service, and wait until it is ready."""
    try:
        http = ServeDeploySchema.model_validate(read_config(config)).http_options
    except ValidationError as invalid:
        problems = (f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors())
        raise ConfigError(f"{config}: {'; '.join(problems)}") from None
    lineup = read_lineup(config)
    if (gpus := torch.cuda.device_count()) < lineup.least_gpus:
        raise ConfigError(
            f"{config}: device is cuda, and gpu times min_replicas comes to {lineup.least_gpus:g} GPUs "
            f"over all deployments, but this machine has {gpus}"
        )
    for settings in lineup.models.values():
        open_family(settings)
    host = "127.0.0.1" if http.host in (None, "0.0.0.0") else str(http.host)
    with suppress(ConnectionError), socket.create_connection((host, http.port)):
        raise ConfigError(f"{config}: http_options.port {http.port} is in use")

    command = [sys.executable, "-m", "deployments.tethered", "run", "--address=local", str(config)]
    with private_environment() as environment:
        process = subprocess.Popen(
            command, env={**environment, **(env or {})}, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        )
        try:
            _wait_until_ready(process, host, http.port)
            yield Server(f"http://{host}:{http.port}", process)
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving_settings(args: Mapping[str, Any], log: Any, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """The service with these settings, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "logging_config": {"enable_access_log": False},
        "controller_options": {"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},
        "applications": [{"name": "rayscribe", "import_path": BUILDER, "args": dict(args)}],
    }
    with TemporaryDirectory() as folder:
        (path := Path(folder, "serve_config.yaml")).write_text(yaml.safe_dump(config))
        with serving(path, log, env) as server:
            yield server


def _wait_until_ready(process: subprocess.Popen[bytes], host: str, port: int) -> None:
    while process.poll() is None:
        with suppress(OSError):
            connection = HTTPConnection(host, port, timeout=5)
            connection.request("GET", "/ready")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.5)
    raise ConfigError("The service did not start. Its log has the cause.")


def main(config: Path) -> None:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with serving(config) as server:
            print(f"\nRayscribe is ready at {server.url} (API reference: {server.url}/docs)\n", flush=True)
            sys.exit(server.process.wait())
    except ConfigError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main(Path(sys.argv[1]))
