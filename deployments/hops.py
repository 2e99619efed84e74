"""How one deployment calls the next. At hundreds of windows a second, Serve's defaults cost more than a core a hop."""

from typing import Any

from ray.serve.handle import DeploymentHandle

_DIRECT_BYTES = 1 << 20

_TRANSPORT = {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # The transcript of a long recording is over gRPC's usual 4 MB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "2000000000",
    # Or gRPC would send the calls to `http_proxy`.
    "grpc_proxy": "",
}

REPLICA_ENVIRONMENT = _TRANSPORT | {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Or glibc hands each window's memory back to the kernel, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

PROXY_ENVIRONMENT = _TRANSPORT | {"RAY_SERVE_PROXY_USE_GRPC": "1", "RAY_max_direct_call_object_size": "1000000"}
"""Serve's proxy starts before the builder runs, so a config has to give it these, as `controller_options`."""


class Hop:
    """Small arguments go by value over gRPC, which costs half as much. Large ones go through the object store."""

    def __init__(self, handle: DeploymentHandle, **options: Any) -> None:
        self._by_reference = handle.options(**options)
        # Replies keep the slower cloudpickle, which Ray's errors need.
        self._by_value = handle.options(_by_reference=False, request_serialization="pickle", **options)

    def remote(self, nbytes: int, *arguments: Any) -> Any:
        return (self._by_value if nbytes < _DIRECT_BYTES else self._by_reference).remote(*arguments)
