"""Starts a decoder's ranks with mpiexec, and stands in for them as one stepping decoder.

Each rank has a socket to this process and is stepped through it. So an idle rank sleeps instead of
spinning in MPI, and every rank learns at once if this process dies.
"""

import io
import os
import pickle
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from engines.errors import ConfigError
from engines.handoff import Copy
from engines.settings import Settings

_MPI_ENVIRONMENT = {
    "HYDRA_IFACE": "lo",  # MPICH
    "OMPI_ALLOW_RUN_AS_ROOT": "1",  # Open MPI, which TensorRT-LLM needs
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class _Pickler(pickle.Pickler):
    """A tensor goes as its own bytes. torch would send all of the batch or pool that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        return (Copy.tensor, (Copy.of(value),)) if isinstance(value, Tensor) else NotImplemented


def send(connections: list[Connection], message: object) -> None:
    _Pickler(data := io.BytesIO()).dump(message)
    for connection in connections:
        connection.send_bytes(data.getbuffer())


class RankGroup[Request, Result]:
    def __init__(self, settings: Settings) -> None:
        mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        if not mpiexec:
            raise ConfigError("tensor_parallel needs mpiexec. Install Open MPI, or: pip install mpich")
        self._ids = count()
        self._requests: dict[int, Request] = {}
        self._changes: list[tuple[int, Request | None]] = []
        self._connections: list[Connection] = []
        size = settings.tensor_parallel
        threads = max(1, int(os.environ.get("OMP_NUM_THREADS", os.cpu_count() or 1)) // size)
        self._folder = TemporaryDirectory(prefix="rayscribe-ranks-")  # Only this user can enter it.
        with socket.create_server(address := f"{self._folder.name}/socket", family=socket.AF_UNIX) as listener:
            self._process = subprocess.Popen(
                [mpiexec, "-n", str(size), sys.executable, "-m", "engines.parallel.rank", address],
                env={**_MPI_ENVIRONMENT, **os.environ, "OMP_NUM_THREADS": str(threads)},
                stdin=subprocess.DEVNULL,
            )
            try:
                listener.settimeout(0.5)
                while len(self._connections) < size:
                    self.check_health()
                    with suppress(TimeoutError):
                        self._connections.append(Connection(listener.accept()[0].detach()))
                send(self._connections, settings)
                leader, _ = self._receive()
                # TensorRT-LLM's first rank passes requests to the others by itself.
                self._stepping = [leader] if settings.decoder_backend == "tensorrt_llm" else self._connections
            except BaseException:
                self.close()
                raise

    def add(self, request: Request) -> None:
        self._requests[id := next(self._ids)] = request
        self._changes.append((id, request))

    def abort(self, request: Request) -> None:
        id = next(id for id, known in self._requests.items() if known is request)
        del self._requests[id]
        self._changes.append((id, None))

    def step(self) -> list[tuple[Request, Result | Exception]]:
        changes, self._changes = self._changes, []
        send(self._stepping, changes)
        return [(self._requests.pop(id), result) for id, result in self._receive()[1]]

    def check_health(self) -> None:
        """mpiexec ends the other ranks, and then itself, when one dies."""
        if self._process.poll() is not None:
            raise RuntimeError(f"A decoder rank has died: mpiexec ended with status {self._process.returncode}")

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.terminate()
        self._folder.cleanup()

    def _receive(self) -> tuple[Connection, Any]:
        """Rank 0 replies. Any rank may report a failure."""
        try:
            sender: Any = wait(self._connections)[0]
            reply = pickle.loads(sender.recv_bytes())
        except (EOFError, OSError):
            raise RuntimeError("A decoder rank has died") from None
        if isinstance(reply, Exception):
            raise reply
        return sender, reply
