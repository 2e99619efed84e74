"""The sample clips, and ways to make recordings out of them."""

import asyncio
import io
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from typer.testing import CliRunner

from benchmarks.workload import read
from engines.audio import RATE
from engines.audio.container import Upload
from engines.options import Options
from rayscribe import corpora
from rayscribe.cli import app
from rayscribe.scoring import Pair, Score

KEY = "test-key"
SAMPLES = Path(__file__).parent.parent / "samples"
CLIPS = corpora.load(str(SAMPLES))
AUDIO = [read(clip.recording) for clip in CLIPS]
HAS_TENSORRT = any(map(find_spec, ("tensorrt", "tensorrt_rtx_bindings")))
TEXTS = [clip.text for clip in CLIPS]


def encode(samples, container="wav", codec="pcm_s16le", rate=RATE, *, seekable=True, start=0.0, options=None, **coding):
    """A file's bytes. `samples` are at RATE: mono, or (channels, samples)."""
    samples = np.atleast_2d(samples).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(samples)]
    file = io.BytesIO()
    target = file if seekable else type("Pipe", (), {"write": file.write})()
    with av.open(target, "w", container, options=options) as output:
        track = output.add_stream(codec, rate, layout=layout, **coding)
        for at in range(0, samples.shape[1], RATE):
            frame = av.AudioFrame.from_ndarray(samples[:, at : at + RATE].T.reshape(1, -1).copy(), "flt", layout)
            frame.rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), at + round(start * RATE)
            output.mux(track.encode(frame))
        output.mux(track.encode(None))
    return file.getvalue()


def upload(recording, name=""):
    data = recording if isinstance(recording, bytes) else encode(recording)
    return Upload(np.frombuffer(data, np.uint8), name)


def transcribe(pipeline, recording, **options):
    return asyncio.run(pipeline.transcribe(upload(recording), Options(**options)))


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def wer(reference, hypothesis):
    return Score([Pair("", reference, hypothesis)]).percent


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def ring_tone(seconds):
    time = np.arange(seconds * RATE) / RATE
    return 0.2 * np.sin(2 * np.pi * 425 * time) * (time % 5 < 1)


def music(seconds):
    """A seeded tune of plucked chords over a drum."""
    random, time = np.random.default_rng(0), np.arange(RATE // 4) / RATE
    notes = []
    for step in random.choice([0, 2, 4, 7, 9, 12], seconds * 4):
        pitches = 220 * 2 ** ((step + np.array([0, 4, 7])) / 12)
        chord = sum(np.sin(2 * np.pi * pitch * n * time) / n for pitch in pitches for n in (1, 2, 3))
        notes.append(0.06 * chord * np.exp(-5 * time) + random.normal(0, 0.1, len(time)) * np.exp(-60 * time))
    return np.concatenate(notes)


def reading(order):
    """The clips joined in this order: the samples and the true text."""
    return np.concatenate([AUDIO[index] for index in order]), " ".join(TEXTS[index] for index in order)
