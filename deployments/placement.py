"""Which GPU a replica runs on.

Ray packs fractions as tightly as it can, which puts two encoders on one GPU and leaves no room for their decoders.
So where a service may outgrow one GPU, Ray only chooses the node, whose GPUs a deployment's replicas take in turn.
"""

import os
import socket
import zlib
from contextlib import suppress
from typing import Any

import ray
from ray import serve

_VISIBLE, _UNASSIGNED = "CUDA_VISIBLE_DEVICES", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
_TAKES_SEAT = "RAYSCRIBE_TAKES_SEAT"

_seats: list[socket.socket] = []


def reservation(
    stage: str, gpus: float, seats: int | None, gpus_per_node: int
) -> tuple[float, int | None, dict[str, Any]]:
    """The GPUs that a replica asks Ray for, the most replicas on a node, and their environment."""
    if stage in ("Features", "Encoder") and gpus <= 0.5:
        gpus /= 2  # In an update the old ones need the new Decoder to drain, so old and new must fit beside it.
    if seats and stage != "Decoder":
        gpus /= gpus_per_node  # All of a node's then fit beside one GPU's decoders, wherever Ray counts them.
    gpus = gpus and max(1, int(round(gpus * 1e4, 2))) / 1e4  # Ray's unit.
    if not seats:
        return gpus, None, {}
    return gpus, min(100, seats * gpus_per_node), {_UNASSIGNED: "1", _TAKES_SEAT: "1"} if gpus_per_node > 1 else {}


def least_gpus_per_node() -> int:
    counts = (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
    return min(filter(None, counts), default=1)


def take_seat() -> None:
    """Must come before CUDA starts. A seat is a socket's name, which is free again when its holder ends."""
    if not os.environ.get(_TAKES_SEAT):
        return
    node, replica = ray.get_runtime_context().get_node_id(), serve.get_replica_context()
    present = next(int(each["Resources"]["GPU"]) for each in ray.nodes() if each["NodeID"] == node)
    gpus = own_gpu().split(",")[:present] if own_gpu() else list(map(str, range(present)))
    row = zlib.crc32(f"{replica.app_name}/{replica.deployment}".encode())
    _seats.append(seat := socket.socket(socket.AF_UNIX))
    for number in range(1000):
        with suppress(OSError):
            seat.bind(f"\0rayscribe-{node}-{row}-{number}")
            os.environ[_VISIBLE] = gpus[number % len(gpus)]
            return
    raise RuntimeError("No seat on a GPU could be taken")


def own_gpu() -> str:
    return os.environ.get(_VISIBLE, "")
