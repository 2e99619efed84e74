"""Hands a tensor from one process to another, without leaving the GPU if they share one.

The sender shares a pool of slots once, by CUDA IPC. After that only slot numbers travel.
"""

import asyncio
import pickle
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from engines.device import wait_for

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Ticket:
    gpu: str
    pool: bytes
    slot: int


@dataclass(frozen=True)
class Copy:
    data: np.ndarray
    """Raw bytes, since numpy has no bfloat16."""
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.cpu().contiguous().view(torch.uint8).numpy(), tensor.dtype)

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
        return _open_pool(parcel.pool)[parcel.slot]
    return None


class Outbox:
    """Holds up to `slots` tensors of one shape, each until its receiver has replied."""

    def __init__(self, like: Tensor, slots: int) -> None:
        self._pool = like.new_empty(slots if like.is_cuda else 0, *like.shape)
        self._free = list(range(len(self._pool)))
        self._shared = pickle.dumps(reduce_tensor(self._pool)) if like.is_cuda else b""

    async def send(self, tensor: Tensor, call: Callable[[Parcel], Awaitable[Reply | None]]) -> Reply:
        """A receiver that replies None could not reach the pool, and is sent a copy."""
        reply = None
        if self._free:
            slot = self._free.pop()
            try:
                self._pool[slot].copy_(tensor)
                await asyncio.to_thread(wait_for, tensor.device)
                reply = await call(Ticket(_gpu_id(), self._shared, slot))
            finally:
                self._free.append(slot)
        reply = reply or await call(await asyncio.to_thread(Copy.of, tensor))
        assert reply is not None
        return reply
