"""A Ray cluster of local nodes that stays on this machine, with the service on it and the means to disturb it."""

import asyncio
import json
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from urllib.request import ProxyHandler, build_opener

import aiohttp
import ray
from ray import serve
from ray._raylet import Config  # type: ignore[attr-defined]
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client
from ray.serve.schema import ReplicaDetails, ServeInstanceDetails

from deployments import privacy
from deployments.app import build
from deployments.hops import PROXY_ENVIRONMENT
from deployments.launch import free_port, private_environment

ON_HEAD = {"node:__internal_head__": 0.001}
_APP = "rayscribe"


@dataclass(frozen=True)
class Answer:
    status: int
    """500 too for a stream that does not end with the sum of its deltas."""
    text: str
    """The transcript, or the error's code."""
    headers: Mapping[str, str]
    sent: float
    ended: float


type Ask = Callable[..., Coroutine[Any, Any, Answer]]
"""Takes a file's bytes and the request's fields."""


class Rig:
    def __init__(self, cluster: Any, port: int) -> None:
        self.cluster, self.url = cluster, f"http://127.0.0.1:{port}"

    def add_worker(self, gpus: int) -> Any:
        return self.cluster.add_node(num_cpus=2, num_gpus=gpus, temp_dir=self.cluster.head_node.get_temp_dir_path())

    def deploy(self, settings: Mapping[str, Any]) -> None:
        serve.run(build(dict(settings)), name=_APP)

    def replicas(self, deployment: str, state: str | None = "RUNNING") -> list[ReplicaDetails]:
        client: Any = _get_global_client()
        details = ServeInstanceDetails(**client.get_serve_details()).applications[_APP].deployments[deployment]
        return [replica for replica in details.replicas if state in (None, replica.state)]

    def place_of(self, replica: ReplicaDetails) -> tuple[str, str]:
        """Its node and its GPU."""
        actor: Any = ray.get_actor(str(replica.actor_name), "serve")
        stats: Any = ray.get(actor.record_routing_stats.remote())
        return str(replica.node_id)[:6], stats["gpu"]

    def metric(self, name: str, by: str) -> Counter[str]:
        """Summed by one label. Ray exports with a delay of a few seconds."""
        sums: Counter[str] = Counter()
        opener = build_opener(ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]
        for node in filter(lambda node: node["Alive"], ray.nodes()):
            with opener.open(f"http://127.0.0.1:{node['MetricsExportPort']}") as page:
                for label, value in re.findall(rf'(?m)^ray_{name}{{.*\b{by}="(.*?)".*}} (\S+)$', page.read().decode()):
                    sums[label] += round(float(value))
        return sums

    def idle(self) -> bool:
        """Whether no slot is in use and nothing is queued."""
        gauges = self.metric("rayscribe_(?:cache_used_slots|queue_depth)", "stage")
        return dict(gauges) == dict.fromkeys(("ingress", "features", "encoder", "decoder"), 0)

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Ask]:
        async def ask(file: bytes, on_text: Callable[[], object] = int, **fields: str) -> Answer:
            form, sent = aiohttp.FormData(fields), time.perf_counter()
            form.add_field("file", file, filename="audio")
            async with session.post(f"{self.url}/v1/audio/transcriptions", data=form) as response:
                body = await response.content.readany()
                on_text()
                body += await response.content.read()
            status, text = _read(response.status, response.content_type, body)
            return Answer(status, text, response.headers, sent, time.perf_counter())

        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(900)) as session:
            yield ask


def _read(status: int, kind: str, body: bytes) -> tuple[int, str]:
    if kind == "text/event-stream":
        *deltas, last = (json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-1])
        whole = "".join(event["delta"] for event in deltas).strip() == last.get("text")
        return (200, last["text"]) if whole else (500, str(last))
    if kind != "application/json":
        return status, body.decode()
    reply = json.loads(body)
    return status, reply["text"] if status == 200 else reply["error"]["code"]


@contextmanager
def local_cluster(logs: bool = False, **head: Any) -> Iterator[Rig]:
    """`head` is what `ray.init` takes for a node, such as `num_gpus`."""
    port = free_port()
    with private_environment() as private, TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        private.pop("RAYSCRIBE_API_KEY", None)
        own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_metrics_report_interval_ms": "1000"}
        with (
            patch.dict(os.environ, private | PROXY_ENVIRONMENT | own, clear=True),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # Ray read `ONE_MACHINE` on import.
        ):
            Config.initialize("")  # Or older versions of Ray keep what they read of the environment on import.
            head = {"num_cpus": os.cpu_count(), "num_gpus": 0, "object_store_memory": 1 << 30, **head}
            head |= {"include_dashboard": False, "dashboard_port": free_port(), "temp_dir": folder}
            cluster = Cluster(initialize_head=True, head_node_args=head)
            try:
                ray.init(cluster.address, namespace="serve", log_to_driver=logs, runtime_env=privacy.RUNTIME_ENV)
                serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
                yield Rig(cluster, port)
            finally:
                ray.shutdown()
                cluster.shutdown()
                serve.context._set_global_client(None)


async def until(holds: Callable[[], object], seconds: float = 600) -> float:
    """How long it took. `holds` may block."""
    start = time.perf_counter()
    while not await asyncio.to_thread(holds):
        if time.perf_counter() - start > seconds:
            raise TimeoutError(f"Waited {seconds:g} s in vain")
        await asyncio.sleep(0.5)
    return time.perf_counter() - start
