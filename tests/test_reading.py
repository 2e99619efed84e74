"""Reading in pieces and on worker processes, which must give what reading from start to end gives."""

import asyncio
import io
import subprocess
import sys
import time
from contextlib import aclosing
from itertools import pairwise

import av
import numpy as np
import psutil
import pytest
from speech import AUDIO, encode, music, reading, silence, upload

from engines.audio import BLOCK, RATE
from engines.audio.decode import decode
from engines.audio.pieces import pieces, plan
from engines.audio.reader import Reader
from engines.audio.reading import Rules, read, warm_up
from engines.audio.speech import continued, detect
from engines.audio.workers import WorkerLostError, Workers
from engines.errors import InputError, TooLargeError
from engines.options import Chunking
from engines.timing import StageTimes

RULES = Rules(30 * RATE, Chunking(), max_seconds=3600)
SPEECH = reading([0, 1, 2, 3, 4])[0]
# In music the detector's state lasts from block to block, and so from piece to piece.
SHOW = np.concatenate([SPEECH, music(20), SPEECH, silence(9), SPEECH[::2]])
STEREO = [SHOW, np.roll(SHOW, 40) / 2]
HOUR = upload(encode(silence(3600), "flac", "flac", 8000))


@pytest.fixture(scope="module")
def started():
    others = psutil.Process().children()
    workers = Workers(3, warm_up)
    (supervisor,) = set(psutil.Process().children()) - set(others)
    yield workers, supervisor
    workers.close()


@pytest.fixture
def workers(started):
    return started[0]


def windows(data, *spread, rules=RULES):
    steps = list(read(upload(data), rules, *spread))
    cut = [window for step in steps for window in step.windows]
    assert cut
    return [(w.offset, w.levelled().tobytes(), w.evidence.tobytes()) for w in cut], steps[-1].duration


def in_pieces(data, lanes):
    split = plan(upload(data), lanes, np.inf)
    sources, found = [pieces(upload(data), split, lane) for lane in range(split.lanes)], []
    while not found or found[-1].tail:
        found.append(next(sources[len(found) % split.lanes]))
    assert len(found) > 1
    assert all(piece.tail.meets(following.head) for piece, following in pairwise(found))
    return np.concatenate([block for piece in found for block in piece.blocks])


def whole(data):
    return np.concatenate(list(decode(upload(data))))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def holds_an_upload(process):
    return any("memfd:rayscribe" in part.path for part in process.memory_maps())


@pytest.mark.parametrize(
    "format",
    [
        ("mp3", "mp3", 22050),
        ("mp3", "mp3", 8000),
        ("flac", "flac", 16000),
        ("flac", "flac", 22050),
        ("wav", "pcm_s24le", 48000),
        ("wav", "pcm_mulaw", 11025),
        ("ipod", "alac", 8000),
    ],
    ids=str,
)
def test_pieces_are_the_samples_of_the_whole(format):
    data = encode(STEREO, *format)
    for lanes in (2, 16):
        np.testing.assert_array_equal(in_pieces(data, lanes), whole(data))


@pytest.mark.parametrize("format", [("ipod", "aac", 16000), ("adts", "aac", 16000), ("ogg", "libopus", 48000)], ids=str)
def test_a_codec_that_makes_noise_differs_only_by_that_and_not_with_the_cores(format):
    data = encode(SHOW, *format)
    samples, expected = in_pieces(data, 1), whole(data)
    np.testing.assert_array_equal(in_pieces(data, 16), samples)
    assert np.std(samples - expected) < 0.05 * np.std(expected)


def test_aac_without_noise_in_a_video_is_exact():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        picture = output.add_stream("mpeg4", 1, width=16, height=16)
        sound = output.add_stream("aac", RATE, {"aac_pns": "0"}, layout="mono")
        for second in range(len(SHOW) // RATE):
            frame = av.AudioFrame.from_ndarray(SHOW[None, second * RATE :][:, :RATE].astype("f"), "flt", "mono")
            frame.rate, frame.pts = RATE, second * RATE
            still = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            output.mux([*picture.encode(still), *sound.encode(frame)])
    np.testing.assert_array_equal(in_pieces(file.getvalue(), 2), whole(file.getvalue()))


def test_blocks_that_are_scored_together_score_as_they_do_in_turn():
    talk, tune = np.resize(AUDIO[0], BLOCK), np.resize(music(9), BLOCK).astype(np.float32)
    blocks, in_turn, state = [talk, tune, tune, tune, tune, talk, talk[::-1], tune, talk[:9000]], [], None
    for block in blocks:
        in_turn += continued(detect([block]), state)
        state = in_turn[-1].state
    assert {scored.state is None for scored in in_turn} == {True, False}
    for scored, expected in zip(detect(blocks), in_turn, strict=True):
        np.testing.assert_allclose(scored.probabilities, expected.probabilities, atol=1e-5)


def damaged(data, at):
    start = int(len(data) * at)
    return data[:start] + bytes(9000) + data[start + 9000 :]


FLAC, MP3 = encode(SHOW, "flac", "flac"), encode(SHOW, "mp3", "mp3", 44100)
FILES = {
    "flac": lambda: FLAC,
    "mp3": lambda: MP3,
    "30 seconds": lambda: encode(SHOW[: 30 * RATE], "flac", "flac"),
    "just past a block": lambda: encode(SHOW[: 2**18 + 10]),
    "damaged flac": lambda: damaged(FLAC, 0.6),
    "damaged mp3": lambda: damaged(MP3, 0.3),
    "damaged aac": lambda: damaged(encode(SHOW, "ipod", "aac"), 0.8),
    "cut off": lambda: FLAC[: len(FLAC) // 2],
    "joined flac": lambda: FLAC + encode(SHOW[::-1], "flac", "flac"),
    "a change of format": lambda: MP3 + encode([SPEECH, SPEECH], "mp3", "mp3", 22050),
    "a late start": lambda: encode(SHOW, "mov", "pcm_s16le", start=3),
}


@pytest.mark.parametrize("name", FILES)
def test_windows_do_not_depend_on_the_cores(workers, name):
    data = FILES[name]()
    expected = windows(data)
    for lanes in (1, 3, 16):
        assert windows(data, workers, lanes) == expected


@pytest.mark.parametrize("lanes", [1, 3])
def test_bad_input_keeps_its_cause(workers, lanes):
    for data, cause in ((b"", "empty"), (b"meeting notes\n" * 50_000, "could not be read")):
        with pytest.raises(InputError, match=cause) as error:
            windows(data, workers, lanes)
        assert error.value.param == "file"
    said_to_be_short = FLAC[:22] + (20 * RATE).to_bytes(4) + FLAC[26:]
    for data in (FLAC, said_to_be_short):
        with pytest.raises(TooLargeError):
            windows(data, workers, lanes, rules=Rules(30 * RATE, Chunking(), max_seconds=60))


def test_recordings_that_wait_hold_up_no_other(workers):
    waiting = [read(HOUR, RULES, workers, 3) for _ in range(2)]
    for steps in waiting:
        next(steps)
    assert windows(AUDIO[0], workers) == windows(AUDIO[0])


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_worker_that_dies_gives_an_error_and_is_replaced(started, lanes):
    workers, supervisor = started
    steps = read(HOUR, RULES, workers, lanes)
    next(steps)
    eventually(lambda: len(supervisor.children()) == 3)
    for worker in supervisor.children():
        worker.kill()
    with pytest.raises(WorkerLostError):
        list(steps)
    assert windows(FLAC, workers, lanes) == windows(FLAC)
    eventually(lambda: len(supervisor.children()) == 3)


def test_leaving_stops_the_reading_and_a_lost_supervisor_is_replaced():
    async def start_and_leave():
        async def consume():
            async with aclosing(reader(HOUR, RULES, StageTimes())) as steps:
                async for _ in steps:
                    assert any(map(holds_an_upload, supervisor.children()))
                    asyncio.get_running_loop().call_soon(request.cancel)

        request = asyncio.create_task(consume())
        await asyncio.wait([request])
        return request

    async def duration():
        return [step.duration async for step in reader(upload(AUDIO[0]), RULES, StageTimes())][-1]

    others = psutil.Process().children()
    reader = Reader(2)
    (supervisor,) = set(psutil.Process().children()) - set(others)
    request = asyncio.run(start_and_leave())
    assert request.cancelled()
    eventually(lambda: not any(map(holds_an_upload, supervisor.children())))

    orphans = supervisor.children()
    supervisor.kill()
    eventually(lambda: supervisor.status() == psutil.STATUS_ZOMBIE)
    assert asyncio.run(duration()) == len(AUDIO[0]) / RATE
    eventually(lambda: not any(map(is_alive, orphans)))
    reader.close()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_end_with_a_parent_that_is_killed():
    script = "from engines.audio.workers import Workers; workers = Workers(2, int); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        eventually(lambda: len(psutil.Process(parent.pid).children(recursive=True)) == 3)
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    eventually(lambda: not any(map(is_alive, descendants)))
