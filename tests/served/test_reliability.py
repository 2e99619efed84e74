"""Quick forms of benchmarks/reliability.py, on one cluster: a head, and a worker with two logical GPUs."""

import asyncio
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from speech import AUDIO, encode, reading

from benchmarks.rig import ON_HEAD, local_cluster, until
from served.processes import assert_on_loopback

SHORT, LONG = encode(AUDIO[1]), encode(reading([0, 1, 2, 3, 4] * 3)[0])
PLACES = 4


@pytest.fixture(scope="module")
def rig():
    with local_cluster() as rig:
        rig.add_worker(gpus=2)
        rig.deploy(
            {
                "model": "openai/whisper-tiny",
                "device": "cpu",
                "precision": "int8",
                "logical_gpus": True,
                "ingress": {"resources": ON_HEAD},
                "features": {"gpu": 0.02},
                "encoder": {"gpu": 0.3},
                "decoder": {"gpu": 0.6, "max_replicas": 2, "target_ongoing_requests": 0.001},
                "decoder.upscale_delay_s": 0,
                "decoder.downscale_delay_s": 0,
                "limits": {"requests": PLACES, "windows_per_request": 1},
            }
        )
        yield rig


@pytest.fixture(scope="module")
def run(rig):
    async def with_client(test):
        async with asyncio.timeout(240), rig.client() as ask:
            return await test(ask)

    return lambda test: asyncio.run(with_client(test))


@pytest.fixture(scope="module")
def undisturbed(run):
    return run(lambda ask: ask(LONG)).text


def test_nothing_listens_beyond_loopback(rig):
    assert_on_loopback(os.getpid())


def test_decoders_scale_up_to_a_gpu_each_and_down_and_the_encoders_own_gets_its_windows(rig, run):
    async def test(ask):
        while len(decoders := rig.replicas("Decoder")) < 2:
            assert (await ask(SHORT)).status == 200
        places = {rig.place_of(decoder): decoder.replica_id for decoder in decoders}
        near = places.pop(rig.place_of(*rig.replicas("Encoder")))
        (far,) = places.values()
        for _ in range(8):
            await ask(SHORT)
        calls = rig.metric("serve_deployment_request_counter_total", "replica")
        assert calls[near] > calls[far] == 0
        await until(lambda: len(rig.replicas("Decoder", None)) == 1)

    run(test)


def test_a_full_queue_refuses_cleanly_and_clients_that_leave_free_everything(rig, run):
    async def test(ask):
        endless = encode(reading([0, 1, 2, 3, 4] * 20)[0], "flac", "flac")
        clients = [asyncio.create_task(ask(endless, stream=str(at % 2 == 0))) for at in range(PLACES)]
        await until(lambda: rig.metric("rayscribe_queue_depth", "stage")["ingress"] == PLACES)
        refused = await ask(SHORT)
        assert (refused.status, refused.text) == (429, "rate_limit_exceeded")
        assert int(refused.headers["Retry-After"]) >= 1
        for client in clients:
            client.cancel()
        await until(rig.idle)
        assert [answer.status for answer in await asyncio.gather(*map(ask, [SHORT] * PLACES))] == [200] * PLACES

    run(test)


def test_a_stream_and_a_whole_request_outlive_their_decoder_and_encoder(rig, run, undisturbed):
    async def test(ask):
        def kill(stage):
            for replica in rig.replicas(stage):
                os.kill(replica.pid, signal.SIGKILL)

        for stage in ("Decoder", "Encoder"):
            while not rig.metric("rayscribe_retries_total", "stage")[stage.lower()]:  # A kill may find it idle.
                answers = await asyncio.gather(ask(LONG, partial(kill, stage), stream="true"), ask(LONG))
                assert [(answer.status, answer.text) for answer in answers] == [(200, undisturbed)] * 2
        return [answer.headers["X-Request-ID"] for answer in answers]

    ids = run(test)
    logs = Path(rig.cluster.head_node.get_logs_dir_path(), "serve").glob("replica*Features*.log")
    losses = [line for log in logs for line in log.read_text().splitlines() if "encoder replica was lost" in line]
    assert any(id in line for id in ids for line in losses)


def test_a_stream_goes_on_when_the_node_with_all_three_stages_is_lost(rig, run, undisturbed):
    (worker,) = rig.cluster.worker_nodes
    rig.add_worker(gpus=2)
    lose = partial(rig.cluster.remove_node, worker, allow_graceful=False)
    answer = run(lambda ask: ask(LONG, lose, stream="true"))
    assert (answer.status, answer.text) == (200, undisturbed)
    assert rig.metric("rayscribe_retries_total", "stage")["features"]
