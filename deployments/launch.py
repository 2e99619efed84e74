"""Runs `serve run` on a Ray cluster of its own that stays on this machine. `make serve` runs this module."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import torch
import yaml
from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from deployments import privacy
from deployments.config import BUILDER, read_config, read_lineup
from deployments.hops import PROXY_ENVIRONMENT
from engines.errors import ConfigError
from engines.families import open_family

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    url: str
    metrics_url: str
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
        yield {**os.environ, "HOME": home, **privacy.ENVIRONMENT, **privacy.ONE_MACHINE}


@contextmanager
def serving(
    config: Path, log: Any = None, env: Mapping[str, str] | None = None, metrics_port: int = 0
) -> Iterator[Server]:
    """Check the config, download the model, start the service, and wait until it is ready."""
    try:
        http = ServeDeploySchema.model_validate(content := read_config(config)).http_options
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
    if "host" not in http.model_fields_set:  # Serve would listen on every interface.
        http.host = _LOOPBACK
        content["http_options"] = {**content.get("http_options", {}), "host": _LOOPBACK}
    host = _LOOPBACK if http.host == "0.0.0.0" else http.host
    for name, address in (("http_options.port", (host, http.port)), ("the metrics port", (_LOOPBACK, metrics_port))):
        with suppress(OSError), socket.create_connection(address):
            raise ConfigError(f"{config}: {name} {address[1]} is in use")
    metrics_port = metrics_port or free_port()

    with private_environment() as environment, NamedTemporaryFile("w", suffix=".yaml") as checked:
        environment.update(env or {})
        if http.host not in (_LOOPBACK, "::1", "localhost") and not environment.get("RAYSCRIBE_API_KEY"):
            print(f"warning: RAYSCRIBE_API_KEY is not set, so the API on {http.host} is open to all", file=sys.stderr)
        yaml.safe_dump(content, checked, sort_keys=False)
        command = [sys.executable, "-m", "deployments.tethered", checked.name, str(metrics_port)]
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        )
        try:
            _wait_until_ready(process, host, http.port)
            yield Server(f"http://{host}:{http.port}", f"http://{_LOOPBACK}:{metrics_port}/metrics", process)
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def config_file(args: Mapping[str, Any]) -> Iterator[Path]:
    """A Serve config with these settings and a free port."""
    config = {
        "http_options": {"port": free_port()},
        "logging_config": {"enable_access_log": False},
        "controller_options": {"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},
        "applications": [{"name": "rayscribe", "import_path": BUILDER, "args": dict(args)}],
    }
    with TemporaryDirectory() as folder:
        (path := Path(folder, "serve_config.yaml")).write_text(yaml.safe_dump(config))
        yield path


@contextmanager
def serving_settings(args: Mapping[str, Any], log: Any, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with config_file(args) as config, serving(config, log, env) as server:
        yield server


def free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_ready(process: subprocess.Popen[bytes], host: str, port: int) -> None:
    while process.poll() is None:
        with suppress(OSError):
            connection = HTTPConnection(host, port, timeout=5)
            connection.request("GET", "/ready")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.5)
    raise ConfigError("The service did not start. Its log has the cause.")


def main(config: Path, metrics_port: int) -> None:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with serving(config, metrics_port=metrics_port) as server:
            print(f"\nRayscribe is ready at {server.url} (the web page; the API reference is at /docs)")
            print(f"Metrics: {server.metrics_url}\n", flush=True)
            sys.exit(server.process.wait())
    except ConfigError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--metrics-port", type=int, default=0, help="on loopback. By default, any that is free")
    main(**vars(parser.parse_args()))
