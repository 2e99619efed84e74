"""Worker processes that run generators over an upload, so that reading shares no interpreter with a GPU's driver.

One process imports everything and forks the workers, which take jobs from one queue. A job has a socket of its own:
each byte on it asks for an item, and closing it ends the job. Data travels as anonymous files in memory.
"""

import gc
import mmap
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NoReturn

import numpy as np

from engines import memfd
from engines.audio.container import Upload

type Start = Callable[..., Iterator[Any]]
"""Given a generator function and arguments, starts `function(upload, *arguments)` and returns its items."""

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc hands each block's memory back to the kernel, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


class WorkerLostError(RuntimeError):
    """A worker ended before its job did."""


class Workers:
    """They start in the background, are replaced if they die, and end with this process however it ends."""

    def __init__(self, count: int, warm_up: Callable[[], object]) -> None:
        self.count, self._warm_up = count, warm_up
        self._lock = threading.Lock()
        self._launch()

    def _launch(self) -> None:
        self._queue, theirs = _socket_pair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(self.count)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
                bufsize=0,
            )
        assert self._process.stdin
        pickle.dump(self._warm_up, self._process.stdin)

    def close(self) -> None:
        self._queue.close()
        self._process.communicate()

    @contextmanager
    def sharing(self, upload: Upload) -> Iterator[Start]:
        """All jobs read one copy of the upload. Leaving ends those that are unfinished."""
        with _memory_file() as data, ExitStack() as jobs:

            def start(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
                ours, theirs = _socket_pair()
                jobs.enter_context(ours).send(b".")  # The worker stays an item ahead.
                with theirs:
                    _send(self._open_queue(), (function, upload.name, arguments), data.fileno(), theirs.fileno())
                return _items(ours)

            data.write(np.ascontiguousarray(upload.data).data)
            data.flush()
            yield start

    def _open_queue(self) -> socket.socket:
        with self._lock:
            if self._process.poll() is not None and self._queue.fileno() >= 0:
                self.close()
                self._launch()
            return self._queue


def _items(job: socket.socket) -> Iterator[Any]:
    while True:
        with suppress(ConnectionError):
            job.send(b".")
        try:
            item, _ = _receive(job)
        except (EOFError, ConnectionError):
            raise WorkerLostError("The process that was reading the recording died.") from None
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _memory_file() -> IO[bytes]:
    return open(memfd.create("rayscribe"), "w+b")


def _send(channel: socket.socket, message: object, *descriptors: int) -> None:
    """However large the message, the sender does not wait for the receiver."""
    with _memory_file() as file:
        pickle.dump(message, file, protocol=5)
        file.seek(0)
        socket.send_fds(channel, [b"."], [file.fileno(), *descriptors])


def _receive(channel: socket.socket, flags: int = 0) -> tuple[Any, list[int]]:
    _, ancillary, *_ = channel.recvmsg(1, socket.CMSG_SPACE(12), flags)  # `socket.recv_fds` ignores its flags.
    if not ancillary:
        raise EOFError
    descriptors = memoryview(ancillary[0][2]).cast("i").tolist()
    with open(descriptors[0], "rb") as file:
        return pickle.load(file), descriptors[1:]


def _work(queue: socket.socket) -> None:
    """A worker's jobs take turns, an item at a time, so one that is not being asked holds up no other."""
    jobs: dict[Any, Iterator[Any]] = {}
    with suppress(EOFError):
        while True:
            # A new job wakes every worker that polls, but only one of those that wait to receive.
            ready = multiprocessing.connection.wait([*jobs, queue]) if jobs else [queue]
            for job in jobs.keys() & ready:
                if not _advance(job, jobs[job]):
                    del jobs[job]
                    job.close()
            with suppress(BlockingIOError):
                if queue in ready:
                    (function, name, arguments), (data, channel) = _receive(queue, socket.MSG_DONTWAIT if jobs else 0)
                    jobs[socket.socket(fileno=channel)] = function(Upload(_mapped(data), name), *arguments)


def _mapped(descriptor: int) -> np.ndarray:
    with open(descriptor, "rb"):
        size = os.fstat(descriptor).st_size
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) if size else b"", np.uint8)


def _advance(job: socket.socket, items: Iterator[Any]) -> bool:
    """Send the next item, or the exception that came instead. False once the other side has left."""
    try:
        if not job.recv(1):
            return False
        try:
            item = next(items)
        except Exception as error:
            item = error.with_traceback(None)
        _send(job, item)
    except ConnectionError:
        return False
    return True


def _supervise(queue: socket.socket, count: int) -> NoReturn:
    pickle.load(sys.stdin.buffer)()
    gc.freeze()  # Or the collector would touch, and so copy, the pages that the workers share.
    os.nice(5)  # Feeding the GPU comes first.
    workers: dict[Any, Any] = {}
    while True:
        while len(workers) < count:
            worker = multiprocessing.get_context("fork").Process(target=_work, args=[queue])
            worker.start()
            workers[worker.sentinel] = worker
        for ended in multiprocessing.connection.wait([0, *workers]):
            if ended == 0:  # Standard input closes when the parent ends.
                os.killpg(0, signal.SIGKILL)
            workers.pop(ended).join()


if __name__ == "__main__":
    _supervise(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
