"""Hands a tensor from one process to another on the same machine, without leaving the GPU if they share one.

The sender shares a pool of slots once, by CUDA IPC or as shared memory. After that only tickets travel.

A sender cannot tell when a call that it gave up has stopped being worked on. So each pool has a file in memory, in
which a receiver locks a slot's byte for as long as it has the tensor. The kernel unlocks it if the receiver dies.
The file also holds each slot's stamp, which changes when the slot is written and so voids older tickets.
"""

import asyncio
import fcntl
import logging
import mmap
import os
import pickle
import platform
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from engines import memfd

_HOST_POOL_BYTES = 256 << 20

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Ticket:
    gpu: str
    """Empty if the pool is in the host's memory."""
    pool: bytes
    slot: int
    stamp: int
    length: int
    nbytes = 0
    """Of the tensor's data that travel."""


@dataclass(frozen=True)
class Copy:
    data: np.ndarray
    """Raw bytes, since numpy has no bfloat16."""
    dtype: torch.dtype
    host: str

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.cpu().contiguous().view(torch.uint8).numpy(), tensor.dtype, platform.node())

    def tensor(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # Read-only memory, which is only read.
            return torch.from_numpy(self.data).view(self.dtype)


Parcel = Ticket | Copy


class _Address(NamedTuple):
    path: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: tuple[Callable[..., Tensor], tuple[object, ...]] | None

    @property
    def exists(self) -> bool:
        """False on another machine, and once the owner has died."""
        with suppress(OSError):
            return self.name in os.readlink(self.path)
        return False


class _Pool:
    """One process's view of a pool. Its file has the slots, unless they are on a GPU, and then the stamps."""

    def __init__(self, address: _Address, file: int, on_gpu: Tensor | None) -> None:
        self.address, self._file = address, file
        weakref.finalize(self, os.close, file)
        self._reading: set[int] = set()
        memory = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        self.stamps = memory[-8 * address.shape[0] :].numpy().view(np.int64)
        host = memory[: -self.stamps.nbytes]
        self.slots = host.view(address.dtype).view(address.shape) if on_gpu is None else on_gpu

    @classmethod
    def create(cls, like: Tensor, count: int) -> Self:
        name, shape = f"rayscribe-pool-{uuid.uuid4().hex}", (count, *like.shape)
        os.ftruncate(file := memfd.create(name), count * (8 + like.nbytes * like.is_cpu))
        on_gpu = like.new_empty(shape) if like.is_cuda else None
        shared = None if on_gpu is None else reduce_tensor(on_gpu)
        return cls(_Address(f"/proc/{os.getpid()}/fd/{file}", name, shape, like.dtype, shared), file, on_gpu)

    @classmethod
    def open(cls, address: _Address) -> Self:
        on_gpu = address.on_gpu[0](*address.on_gpu[1]) if address.on_gpu else None
        return cls(address, os.open(address.path, os.O_RDWR), on_gpu)

    def claim(self, slot: int) -> bool:
        """For writing. False while a receiver has the slot."""
        if locked := self._lock(slot, fcntl.LOCK_EX):
            self.stamps[slot] += 1
            self._unlock(slot)
        return locked

    def read(self, ticket: Ticket) -> Tensor | None:
        slot = ticket.slot
        if slot in self._reading or not self._lock(slot, fcntl.LOCK_SH):  # A process has one lock on a byte.
            return None
        self._reading.add(slot)
        weakref.finalize(tensor := self.slots[slot, : ticket.length], self._unlock, slot)
        return tensor if self.stamps[slot] == ticket.stamp else None

    def _lock(self, slot: int, kind: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, slot: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
        self._reading.discard(slot)


_opened: dict[bytes, _Pool] = {}


@cache
def _gpu_id() -> str:
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def receive(parcel: Parcel, device: torch.device) -> Tensor | None:
    """The tensor, valid while this very object is referred to. None if it is out of reach, or no longer there."""
    if isinstance(parcel, Copy):
        return parcel.tensor()
    if parcel.gpu and (device.type != "cuda" or parcel.gpu != _gpu_id()):
        return None
    if parcel.pool not in _opened:
        if not (address := pickle.loads(parcel.pool)).exists:
            return None
        try:
            _opened[parcel.pool] = _Pool.open(address)
        except (OSError, RuntimeError) as error:  # Its owner may have died this instant.
            logger.warning("A pool of slots could not be opened, so windows come as copies: %s", error)
            return None
    return _opened[parcel.pool].read(parcel)


def close_orphaned_pools() -> None:
    """A dead sender's pool takes up memory until every receiver lets go. Tensors that are in use stay valid."""
    for key in [key for key, pool in _opened.items() if not pool.address.exists]:
        del _opened[key]


def shares_device(parcel: Parcel, device: torch.device) -> bool:
    """Whether the sender of a parcel that was received competes with the receiver for its processors."""
    if isinstance(parcel, Ticket):
        return bool(parcel.gpu) or device.type == "cpu"
    return device.type == "cpu" and parcel.host == platform.node()


class Outbox:
    """Up to `slots` tensors like this one or shorter. On a GPU, within a quarter of this fraction of its memory."""

    def __init__(self, like: Tensor, slots: int, fraction: float) -> None:
        room = int(torch.cuda.mem_get_info()[1] * fraction / 4) if like.is_cuda else _HOST_POOL_BYTES
        self.slots = min(slots, room // like.nbytes) if memfd.AVAILABLE else 0
        self._free = deque(range(self.slots))
        self._placed: dict[int, tuple[int, Callable[[], object]]] = {}
        """By a tensor's id: its slot, and what frees that."""
        if self.slots:
            self._pool = _Pool.create(like, self.slots)
            self._gpu, self._shared = _gpu_id() if like.is_cuda else "", pickle.dumps(self._pool.address)

    @property
    def used(self) -> int:
        return len(self._placed)

    def place(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """Each item in a slot, while there are any. A slot is free again when its tensor is sent or dropped."""
        items, index = list(batch), 0
        for _ in range(len(self._free)):
            if index == len(items):
                break
            if not self._pool.claim(slot := self._free.pop()):
                self._free.appendleft(slot)
                continue
            placed = self._pool.slots[slot, : len(items[index])]
            self._placed[id(placed)] = slot, weakref.finalize(placed, self._release, id(placed))
            items[index] = placed.copy_(items[index])
            index += 1
        return items

    def _release(self, key: int) -> None:
        self._free.append(self._placed.pop(key)[0])

    async def send[Reply](self, tensor: Tensor, call: Callable[[Parcel], Awaitable[Reply | None]]) -> Reply:
        """A receiver that replies None could not reach the pool, and is sent a copy."""
        slot, release = self._placed.get(id(tensor), (None, lambda: None))
        try:
            reply = None
            if slot is not None:
                reply = await call(Ticket(self._gpu, self._shared, slot, int(self._pool.stamps[slot]), len(tensor)))
            reply = reply or await call(await asyncio.to_thread(Copy.of, tensor))
        finally:
            release()
        assert reply is not None
        return reply
