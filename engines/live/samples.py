"""Turns a stream of bare PCM or G.711 into samples at RATE."""

from typing import Literal, cast

import av
import numpy as np

from engines.audio import RATE

Codec = Literal["pcm_s16le", "pcm_mulaw", "pcm_alaw"]


class SampleDecoder:
    """The bytes may be cut anywhere, even inside a sample."""

    def __init__(self, codec: Codec, rate: int) -> None:
        self._decoder = cast(av.AudioCodecContext, av.CodecContext.create(codec, "r"))
        self._decoder.sample_rate, self._decoder.layout = rate, "mono"
        self._resampler = av.AudioResampler("flt", rate=RATE, threads=1)
        self._width, self._rest = 2 if codec == "pcm_s16le" else 1, b""

    def __call__(self, data: bytes) -> np.ndarray:
        data = self._rest + data
        whole = len(data) - len(data) % self._width
        self._rest = data[whole:]
        frames = self._decoder.decode(av.Packet(data[:whole])) if whole else []
        arrays = [each.to_ndarray()[0] for frame in frames for each in self._resampler.resample(frame)]
        return np.concatenate([np.zeros(0, np.float32), *arrays])
