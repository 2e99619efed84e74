"""The workload: 30 s windows of real speech, each decoded for 32 to 96 tokens."""

import io
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import cast

import av
import numpy as np
import torch

from engines import clip
from engines.audio import RATE
from engines.hub import fetch
from rayscribe import corpora

TOKENS = (32, 96)
MEAN_TOKENS = sum(TOKENS) // 2
WINDOW = 30 * RATE

SHAPES = {"large-v3": {"decoder_layers": 32}, "turbo": {}}
"""Changes to turbo's configuration. The two share an encoder and a vocabulary."""
_TEMPLATE = "openai/whisper-large-v3-turbo"


def read(recording: Path | bytes) -> np.ndarray:
    return clip.samples(recording if isinstance(recording, bytes) else recording.read_bytes())


def speech_windows(source: str, count: int) -> list[np.ndarray]:
    """Distinct windows, from the corpus joined end to end and repeated as needed."""
    speech = np.concatenate([read(utterance.recording) for utterance in corpora.load(source, limit=200)])
    starts = np.random.default_rng(0).choice(len(speech), count, replace=False)
    looped = np.resize(speech, len(speech) + WINDOW)
    return [looped[start : start + WINDOW] for start in starts]


def flac(samples: np.ndarray) -> bytes:
    return _encoded(samples, "flac", RATE, "mono")


def hour_of_mp3(windows: Sequence[np.ndarray]) -> bytes:
    """44.1 kHz stereo at 128 kbit/s. Parts without headers join into one stream, so they are encoded side by side."""
    bare = {"write_xing": "0", "id3v2_version": "0", "reservoir": "0"}
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda window: _encoded(window, "mp3", 44_100, "stereo", **bare), windows[:15])
        return b"".join(islice(cycle(parts), 3600 * RATE // WINDOW))


def _encoded(samples: np.ndarray, codec: str, rate: int, layout: str, **options: str) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", codec, options=options) as container:
        track = cast(av.AudioStream, container.add_stream(codec, rate, layout=layout, bit_rate=128_000))
        frame = av.AudioFrame.from_ndarray((samples * 32768).clip(-32768, 32767).astype(np.int16)[None], "s16", "mono")
        frame.rate = RATE
        container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def save_random_model(folder: Path, template: str = _TEMPLATE, **changes: object) -> Path:
    """A checkpoint with seeded random weights, which every contestant loads like any other."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    source = fetch(template, ["*.json", "*.txt"])
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(source, **changes))
    model.half().save_pretrained(folder)
    for path in [*source.glob("*.json"), *source.glob("*.txt")]:
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder
