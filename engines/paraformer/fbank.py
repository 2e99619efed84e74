"""Kaldi's log-mel filter bank: by kaldifeat where it is installed, and by kaldi-native-fbank otherwise."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import kaldi_native_fbank
import numpy as np
import torch
from torch import Tensor

from engines.audio import RATE
from engines.device import upload
from engines.errors import ConfigError
from engines.paraformer.config import Frontend

type Fbank = Callable[[Sequence[np.ndarray]], tuple[Tensor, list[int]]]
"""From clips of at least one frame to all their frames, end to end, and how many each has."""


def open_fbank(frontend: Frontend, device: torch.device) -> Fbank:
    if not find_spec("kaldifeat"):
        return partial(_one_by_one, _filled(kaldi_native_fbank.FbankOptions(), frontend), device)
    try:
        kaldifeat = import_module("kaldifeat")
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"kaldifeat is installed but does not load. Build it again or remove it: {reason}") from None
    options = _filled(kaldifeat.FbankOptions(), frontend)
    options.device = device
    return partial(_batched, kaldifeat.Fbank(options), device)


def _filled(options: Any, frontend: Frontend) -> Any:
    """The two libraries name their options alike. There is no dither, so that results repeat."""
    frames = options.frame_opts
    frames.samp_freq, frames.window_type, frames.dither, frames.snip_edges = RATE, frontend.window, 0, True
    frames.frame_length_ms, frames.frame_shift_ms = frontend.frame_length, frontend.frame_shift
    options.mel_opts.num_bins = frontend.n_mels
    return options


def _batched(computer: Any, device: torch.device, clips: Sequence[np.ndarray]) -> tuple[Tensor, list[int]]:
    samples = upload(np.concatenate(clips), device, torch.float32)
    frames = computer(list(samples.split([len(clip) for clip in clips])))
    return torch.cat(frames), [len(each) for each in frames]


def _one_by_one(options: Any, device: torch.device, clips: Sequence[np.ndarray]) -> tuple[Tensor, list[int]]:
    frames = []
    for clip in clips:
        computer = kaldi_native_fbank.OnlineFbank(options)
        computer.accept_waveform(RATE, clip.data)
        computer.input_finished()
        frames.append(np.array([computer.get_frame(index) for index in range(computer.num_frames_ready)]))
    return upload(np.concatenate(frames), device, torch.float32), [len(each) for each in frames]
