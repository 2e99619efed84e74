"""A rank's place among the others, and the sums that join them."""

import os

import torch
from torch import Tensor


class World:
    """One process on its own."""

    rank, size = 0, 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks. Every rank gets the same bits, and so makes the same choices."""
        return tensor

    def least(self, number: int) -> int:
        return number


class MpiWorld(World):
    """Rank r uses GPU r. Sums go through NCCL on GPUs, where a CUDA graph can hold them, and else through MPI."""

    def __init__(self, device: str, rendezvous: str) -> None:
        from mpi4py import MPI

        self._mpi, self._ranks = MPI, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        if device == "cuda":
            torch.cuda.set_device(self.rank)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.distributed.init_process_group("nccl", f"file://{rendezvous}", world_size=self.size, rank=self.rank)

    def sum(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            torch.distributed.all_reduce(tensor)
            return tensor
        total = tensor.float().contiguous()
        self._ranks.Allreduce(self._mpi.IN_PLACE, total.numpy())
        return total.to(tensor.dtype)

    def least(self, number: int) -> int:
        return self._ranks.allreduce(number, self._mpi.MIN)
