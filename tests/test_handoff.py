"""Pools of slots between real processes: in the host's memory, and on a GPU if there is one."""

import asyncio
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context

import pytest
import torch

from engines import handoff
from engines.handoff import Copy, Outbox, Ticket, close_orphaned_pools, receive

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
KEPT = []


@pytest.fixture
def other():
    (context := get_context("forkserver")).set_forkserver_preload(["torch", "pytest"])
    with ProcessPoolExecutor(1, context) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def read(parcel, device, keep=False):
    tensor = receive(parcel, torch.device(device))
    KEPT[:] = [tensor] * keep
    return None if tensor is None else tensor.tolist()


def kept():
    return KEPT[0].tolist()


def die(process):
    with suppress(RuntimeError):
        process(os._exit, 1)


def abandoned(outbox, values, device):
    """The parcel of a call that is cancelled."""

    async def call(parcel):
        parcels.append(parcel)
        raise asyncio.CancelledError

    parcels = []
    (placed,) = outbox.place(torch.tensor([values], device=device))
    placed.tolist()  # Waits for the copy.
    with suppress(asyncio.CancelledError):
        asyncio.run(outbox.send(placed, call))
    return parcels[0]


def offered(device):
    KEPT.append(Outbox(torch.zeros(2, device=device), 2, 0.1))
    return abandoned(KEPT[-1], [1.0, 2.0], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("slots", "kind"), [(0, Copy), (1, Ticket)])
def test_a_tensor_arrives_with_or_without_a_slot(dtype, slots, kind):
    async def call(parcel):
        assert isinstance(parcel, kind)
        return [receive(pickle.loads(pickle.dumps(parcel)), torch.device("cpu"))]

    tensor = torch.randn(5, 3).to(dtype).T
    outbox = Outbox(tensor, slots, 0.1)
    assert torch.equal(asyncio.run(outbox.send(outbox.place([tensor[:2]])[0], call))[0], tensor[:2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("elsewhere", "sent"), [(False, [Ticket]), (True, [Ticket, Copy])])
def test_a_tensor_stays_on_a_shared_device_and_is_copied_to_another(other, device, elsewhere, sent):
    async def call(parcel):
        kinds.append(type(parcel))
        if elsewhere and isinstance(parcel, Ticket):
            parcel = replace(parcel, gpu="another")
        return other(read, parcel, device)

    outbox = Outbox(torch.zeros(4, device=device), 1, 0.1)
    for _ in range(2):
        kinds, tensor = [], torch.randn(4, device=device)
        (placed,) = outbox.place(tensor[None])
        assert placed.tolist() == asyncio.run(outbox.send(placed, call)) == tensor.tolist()
        assert (kinds, outbox.used) == (sent, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_slot_is_not_reused_while_it_is_read_and_not_lost_when_its_reader_dies(other, device):
    outbox = Outbox(torch.zeros(2, device=device), 1, 0.1)
    first = abandoned(outbox, [1.0, 2.0], device)
    assert other(read, first, device, True) == [1, 2]
    assert isinstance(abandoned(outbox, [3.0, 4.0], device), Copy)
    assert other(kept) == [1, 2]

    other(read, Copy.of(torch.zeros(1)), device)
    second = abandoned(outbox, [5.0, 6.0], device)
    assert other(read, first, device) is None, "the ticket is void"
    assert other(read, second, device, True) == [5, 6]

    die(other)
    while isinstance(abandoned(outbox, [7.0, 8.0], device), Copy):  # Until the kernel has cleared up.
        pass
    assert outbox.used == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_pool_whose_owner_died_stays_readable_while_in_use_and_is_then_let_go(other, device):
    ticket, unopened = other(offered, device), other(offered, device)
    tensor = receive(ticket, torch.device(device))
    close_orphaned_pools()
    assert ticket.pool in handoff._opened
    die(other)
    while ticket.pool in handoff._opened:
        close_orphaned_pools()
    assert tensor.tolist() == [1, 2]
    assert receive(unopened, torch.device(device)) is None
