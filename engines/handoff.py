"""Hands a tensor from one process to another, without leaving the GPU if they share one.

The sender shares a pool of slots once, by CUDA IPC. After that only slot numbers travel.
"""

import asyncio
import pickle
import platform
import warnings
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Ticket:
    gpu: str
    pool: bytes
    slot: int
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


@cache
def _gpu_id() -> str:
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


@lru_cache(maxsize=16)
def _open_pool(shared: bytes) -> Tensor:
    rebuild, arguments = pickle.loads(shared)
    return rebuild(*arguments)


def receive(parcel: Parcel, device: torch.device) -> Tensor | None:
    """The tensor, valid until the sender has its reply. None if it lies on another GPU."""
    if isinstance(parcel, Copy):
        return parcel.tensor()
    if device.type == "cuda" and parcel.gpu == _gpu_id():
        return _open_pool(parcel.pool)[parcel.slot, : parcel.length]
    return None


def shares_device(parcel: Parcel, device: torch.device) -> bool:
    """Whether the sender of a parcel that was received competes with the receiver for its processors."""
    return isinstance(parcel, Ticket) or (device.type == "cpu" and parcel.host == platform.node())


class Outbox:
    """Up to `slots` tensors like this one or shorter, within a quarter of this fraction of the GPU's memory."""

    def __init__(self, like: Tensor, slots: int, fraction: float) -> None:
        room = int(torch.cuda.mem_get_info()[1] * fraction / 4) // like.nbytes if like.is_cuda else 0
        self._pool = like.new_empty(min(slots, room), *like.shape)
        self._free = list(range(len(self._pool)))
        self._shared = pickle.dumps(reduce_tensor(self._pool)) if len(self._pool) else b""

    def place(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """Each item in a slot, while there are any. A slot is free again when its tensor is dropped."""
        items = list(batch)
        for index in range(min(len(items), len(self._free))):
            slot = self._free.pop()
            items[index] = self._pool[slot, : len(items[index])].copy_(items[index])
            weakref.finalize(items[index], self._free.append, slot)
        return items

    async def send(self, tensor: Tensor, call: Callable[[Parcel], Awaitable[Reply | None]]) -> Reply:
        """A receiver that replies None could not reach the pool, and is sent a copy."""
        reply = None
        if tensor._base is self._pool:
            slot = int(tensor.storage_offset()) // self._pool.stride(0)
            reply = await call(Ticket(_gpu_id(), self._shared, slot, len(tensor)))
        reply = reply or await call(await asyncio.to_thread(Copy.of, tensor))
        assert reply is not None
        return reply
