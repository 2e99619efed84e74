import asyncio
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest
import torch

from engines.handoff import Copy, Outbox, Ticket, receive


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_on_the_cpu_is_copied(dtype):
    async def call(parcel):
        return [receive(pickle.loads(pickle.dumps(parcel)), torch.device("cpu"))]

    tensor = torch.randn(5, 3).to(dtype).T
    assert torch.equal(asyncio.run(Outbox(tensor, 2, 0.1).send(tensor, call))[0], tensor)


def read(parcel):
    tensor = receive(parcel, torch.device("cuda"))
    return None if tensor is None else tensor.tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("elsewhere", "sent"), [(False, [Ticket]), (True, [Ticket, Copy])])
def test_a_tensor_stays_on_a_shared_gpu_and_is_copied_to_another(elsewhere, sent):
    async def call(parcel):
        kinds.append(type(parcel))
        torch.cuda.synchronize()
        if elsewhere and isinstance(parcel, Ticket):
            parcel = replace(parcel, gpu="another")
        return await asyncio.wrap_future(receiver.submit(read, parcel))

    outbox = Outbox(torch.zeros(4, device="cuda"), 1, 0.1)
    with ProcessPoolExecutor(1, get_context("spawn")) as receiver:
        for _ in range(2):
            kinds, tensor = [], torch.randn(4, device="cuda")
            (placed,) = outbox.place(tensor[None])
            assert asyncio.run(outbox.send(placed, call)) == placed.tolist() == tensor.tolist()
            assert kinds == sent
            del placed
