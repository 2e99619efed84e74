"""The program that each rank runs."""

import os
import pickle
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from engines.errors import ConfigError
from engines.families import open_family
from engines.parallel.group import send
from engines.parallel.world import MpiWorld


def _listen(connection: Connection, inbox: SimpleQueue[bytes]) -> None:
    """On its own thread, so that the rank ends with its replica even in a build or a stuck step."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv_bytes())
    os._exit(0)


def _serve(connection: Connection, inbox: SimpleQueue[bytes], rendezvous: str) -> None:
    settings = pickle.loads(inbox.get())
    world = MpiWorld(settings.device, rendezvous)
    if world.size != settings.tensor_parallel:
        raise ConfigError("mpiexec and mpi4py come from different MPI libraries. Keep only one installed.")
    decoder = open_family(settings).stepping_decoder(world)
    replies_to = [connection] if world.rank == 0 else []
    send(replies_to, [])
    ids: dict[Any, int] = {}
    while True:
        ended: list[tuple[int, Exception]] = []
        for id, request in pickle.loads(inbox.get()):
            if request is None:
                for aborted in [known for known in ids if ids[known] == id]:
                    decoder.abort(aborted)
                    del ids[aborted]
                ended = [(other, error) for other, error in ended if other != id]
                continue
            try:
                decoder.add(request)
                ids[request] = id
            except ValueError as error:
                ended.append((id, error))
        send(replies_to, [*ended, *((ids.pop(request), result) for request, result in decoder.step())])


def main(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    try:
        _serve(connection, inbox, f"{address}.nccl")
    except ConfigError as error:
        send([connection], error)
    except Exception:
        send([connection], RuntimeError(f"A decoder rank failed:\n{traceback.format_exc()}"))
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
