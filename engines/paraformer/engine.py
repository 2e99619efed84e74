"""Decodes waiting clips in padded batches, each in one step."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engines.decoding.clips import Clip
from engines.device import Download, Stream, upload
from engines.paraformer.cif import Predictor, integrate, token_frames
from engines.paraformer.decoder import Decoder
from engines.paraformer.text import Vocabulary
from engines.transcript import Decoded

_NEED_NO_PLAN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's attention is compiled for each new shape."""


def padded(length: int) -> int:
    """Above `length`, and a multiple of 16, which suits a GPU's kernels and keeps the shapes few."""
    return length // 16 * 16 + 16


class OnePassDecoder:
    def __init__(
        self, predictor: Predictor, decoder: Decoder, vocabulary: Vocabulary, state_seconds: float, batch_size: int
    ) -> None:
        self._predictor, self._decoder, self._vocabulary = predictor, decoder, vocabulary
        self._state_seconds, self._batch_size = state_seconds, batch_size
        self._like = decoder.after_norm.weight
        self._stream = Stream(self._like.device)
        self._waiting: list[Clip] = []
        self._run([self._like[None]])

    def add(self, request: Clip) -> None:
        self._waiting.append(request)

    def abort(self, request: Clip) -> None:
        self._waiting.remove(request)

    def step(self) -> list[tuple[Clip, Decoded | Exception]]:
        """The clip that has waited longest, with those that are nearest to it in length."""
        if not self._waiting:
            return []
        start, length = time.perf_counter(), self._waiting[0].states.shape[0]
        batch = sorted(self._waiting, key=lambda clip: abs(clip.states.shape[0] - length))[: self._batch_size]
        taken = set(batch)
        self._waiting = [clip for clip in self._waiting if clip not in taken]
        results = [self._read(*row) for row in zip(batch, *self._run([clip.states for clip in batch]), strict=True)]
        seconds = time.perf_counter() - start
        for result in results:
            if isinstance(result, Decoded):
                result.times.record("decoder", seconds, len(batch))
        return list(zip(batch, results, strict=True))

    def _run(self, clips: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """CIF's totals for each frame, and the best id and its log-probability for each token."""
        like, sizes = self._like, [clip.shape[0] for clip in clips]
        with self._stream.use(), sdpa_kernel(_NEED_NO_PLAN):
            states = like.new_zeros(len(clips), padded(max(sizes)), len(like))
            for row, clip, size in zip(states, clips, sizes, strict=True):
                row[:size].copy_(clip, non_blocking=like.is_cuda)
            exact, lengths = states.float(), upload(sizes, like.device)
            totals = self._predictor(exact, lengths)
            (host_totals,) = Download(totals).wait()

            tokens = padded(int(np.nan_to_num(host_totals[:, -1]).max()))
            fired = torch.arange(1, tokens + 1, device=like.device) <= totals[:, -1:]
            heard = torch.arange(states.shape[1], device=like.device) < lengths[:, None]
            logits = self._decoder(integrate(exact, totals, tokens).to(like.dtype), fired, states, heard)
            logprobs, ids = Download(*logits.log_softmax(-1, dtype=torch.float32).max(-1)).wait()
        return host_totals, ids, logprobs

    def _read(self, clip: Clip, totals: np.ndarray, ids: np.ndarray, logprobs: np.ndarray) -> Decoded | Exception:
        if np.isnan(totals[-1]) or np.isnan(logprobs[: int(totals[-1])]).any():
            return FloatingPointError("The model's numbers overflowed. Set precision to bf16 or fp32.")
        starts, ends = (np.array(token_frames(totals)) * self._state_seconds).clip(0, clip.job.seconds).tolist()
        count, languages = len(starts), clip.job.options.languages
        return Decoded(
            self._vocabulary.segments(ids[:count].tolist(), logprobs[:count].tolist(), starts, ends, languages)
        )
