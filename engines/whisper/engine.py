"""The torch decoder: admits and retires searches at every step."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count

import torch
from torch import Tensor

from engines.decoding.graphs import EagerRunner, GraphRunner
from engines.decoding.scheduler import Plan, Scheduler, Sequence
from engines.device import Download, Stream, open_device, upload
from engines.errors import ConfigError
from engines.options import MAX_BEAM_SIZE
from engines.parallel.world import World
from engines.settings import Settings
from engines.whisper.beams import advance_beams
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.choice import Chooser
from engines.whisper.network import LoadedDecoder
from engines.whisper.results import Ended, Results
from engines.whisper.search import DETECT, Hypothesis, Search
from engines.whisper.slots import Slots
from engines.whisper.tokenizer import Tokenizer

PROMPT_LANES = 64
"""Lanes beyond one for each slot, so that prompts move quickly through a full decoder."""
_WORKING_BYTES = 3 << 29
"""The CUDA context, the graphs and their activations."""
_LAYERS_A_BURST = 32
"""So many fill the decoder's turn on a GPU that it shares. Nearly alone, half as many end a search sooner."""
_SEARCHES_A_LAYER = 8
"""A layer takes about as long as the host needs to admit and retire for so many searches."""


@dataclass(eq=False, kw_only=True)
class _Entry(Sequence):
    search: Search
    number: int = field(default_factory=count().__next__)
    admitted_at: float = 0.0
    batch: int = 0
    length: int = 0
    """Zero until the search has ended."""

    @property
    def ended(self) -> Ended:
        frames = min(self.search.frames, len(self.search.states))
        return Ended(self.slots[0], self.prompt_length, self.length - self.prompt_length, frames)


class TorchDecoder:
    """On a GPU the host runs a step ahead: it launches the next step before it learns who ended in the last.

    A step therefore decides everything on the device, and treats searches that have ended as idle.
    A shallow model's steps are quicker than the host can admit and retire for, so they go in bursts.
    """

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, world: World) -> None:
        device = open_device(settings.device)
        shape, self._tokenizer, self._device = checkpoint.shape, tokenizer, device
        self._network = LoadedDecoder(checkpoint, settings, world)
        slots, self.lone = settings.decoder.batch_size, None
        if device.type == "cuda":
            self.lone = self._network.lone_window()
            fitting = self._slots_that_fit(settings.decoder.gpu, self._network.nbytes + self.lone.nbytes)
            slots = world.least(min(slots, fitting))
        self._cache = self._network.cache(slots + 1)
        self._state = Slots(slots, shape.max_target_positions, tokenizer, device)
        chooser = import_module("engines.whisper.choice_kernels").FusedChooser if device.type == "cuda" else Chooser
        self._choose = chooser(tokenizer, checkpoint.suppressed_tokens, device)
        self._scheduler: Scheduler[_Entry] = Scheduler(slots, slots + PROMPT_LANES)
        self._entries: dict[Search, _Entry] = {}
        self._launched: deque[tuple[list[_Entry], Download]] = deque()
        self._retired: list[tuple[list[_Entry], Download]] = []
        self.steps_ahead = 1 if device.type == "cuda" else 0
        self._layers = shape.decoder_layers

        self._stream = Stream(device)
        with self._stream.use():
            self._run = (
                GraphRunner(self._advance, device, slots + PROMPT_LANES, self._state.idle)
                if device.type == "cuda"
                else EagerRunner(self._advance, device)
            )
            self._results = Results(self._network, self._cache, self._state)
        self._warm_up()

    def add(self, search: Search) -> None:
        self._cache.check_fits(search.states)
        barrier = search.prompt.index(DETECT) if DETECT in search.prompt else 0
        self._entries[search] = _Entry(len(search.prompt), search.beam_size, barrier, search=search)
        self._scheduler.add(self._entries[search])

    def abort(self, search: Search) -> None:
        if not (entry := self._entries.pop(search)).length:
            self._scheduler.remove(entry)

    def step(self) -> list[tuple[Search, Hypothesis | Exception]]:
        ready, self._retired = self._retired, []
        with self._stream.use():
            if self._scheduler:
                for _ in range(self._burst() if self.steps_ahead else 1):
                    self._launch(self._scheduler.plan())
                self._launched.append((list(self._scheduler.running), Download(self._state.length)))
            while len(self._launched) > self.steps_ahead:
                self._retire(*self._launched.popleft())
        if not (self.steps_ahead and self._scheduler):
            ready, self._retired = ready + self._retired, []
        return [ended for retired in ready for ended in self._hypotheses(*retired)]

    def _burst(self) -> int:
        running = len(self._scheduler.running)
        least = _LAYERS_A_BURST if running > 2 else _LAYERS_A_BURST // 2
        return max(1, least // self._layers) + running // (_SEARCHES_A_LAYER * self._layers)

    def _warm_up(self) -> None:
        """Run the parts of a step that no graph holds: admission, beams and alignment."""
        silence = torch.zeros_like(self._cache.audio[0], device="cpu")
        prompt, bias = ([self._tokenizer.start, self._tokenizer.no_timestamps], self._state.language_bias[0].cpu())
        for width in (1, 2):
            self.add(Search(silence, len(silence), prompt, bias.numpy(), 5, 5, beam_size=width))
        while self._entries:
            self.step()

    def _slots_that_fit(self, fraction: float, taken: int) -> int:
        free, total = torch.cuda.mem_get_info()
        slot_bytes = self._network.cache(1, "meta").nbytes
        slots = int(min(total * fraction - taken, free) - _WORKING_BYTES) // slot_bytes - 1
        if slots < MAX_BEAM_SIZE:
            raise ConfigError(
                f"decoder.gpu: {fraction} of a GPU with {total >> 30} GiB, {free >> 30} GiB of it free, "
                f"leaves no room for the cache of {MAX_BEAM_SIZE} sequences"
            )
        return slots

    def _launch(self, plan: Plan[_Entry]) -> None:
        for entry in plan.admitted:
            entry.admitted_at = time.perf_counter()
            self._cache.admit(entry.slots[0], entry.search.states)
        if plan.admitted:
            self._state.assign([(entry.search, entry.slots) for entry in plan.admitted])
        if self.lone and len(plan.slots) == 1:
            self.lone.hold(self._cache.audio[plan.slots[0]], self._scheduler.running[0].number)
        self._run(plan)

        by_width = defaultdict(list)
        for entry, continued in plan.choosing.items():
            if entry.width > 1:
                # The host may have fed a search past its end, which it has yet to learn of.
                position = min(entry.fed, entry.search.max_length - 1)
                by_width[entry.width].append([continued, entry.slots, [position] * entry.width])
        for searches in by_width.values():
            sources, slots, positions = upload(searches, self._device).unbind(1)
            advance_beams(self._state, sources, slots, positions[:, 0], self._tokenizer.end)

    def _advance(self, slots: Tensor, positions: Tensor) -> None:
        """The step itself, which on a GPU is captured as a graph."""
        lanes = self._state.lanes(slots, positions)
        logits, queries = self._network(lanes, self._cache, self.lone if len(slots) == 1 else None)
        self._cache.queries[lanes.slots, lanes.positions] = queries
        self._choose(logits, self._state, lanes.slots, lanes.positions)

    def _retire(self, entries: list[_Entry], report: Download) -> None:
        """Free the slots of searches that have ended. Their results are copied out ahead of any reuse."""
        lengths, batch = report.wait()[0].tolist(), len(self._scheduler.running)
        ended = [entry for entry in entries if lengths[entry.slots[0]] and entry in self._scheduler.running]
        if not ended:
            return
        for entry in ended:
            entry.length, entry.batch = lengths[entry.slots[0]], batch
            self._scheduler.remove(entry)
        at_once = max(1, self._results.most_tokens // max(entry.ended.tokens for entry in ended))
        for first in range(0, len(ended), at_once):
            some = ended[first : first + at_once]
            self._retired.append((some, self._results([entry.ended for entry in some])))

    def _hypotheses(self, entries: list[_Entry], results: Download) -> Iterator[tuple[Search, Hypothesis]]:
        for entry, tokens, logprobs, no_speech_prob, frames in zip(entries, *results.wait(), strict=True):
            if self._entries.pop(entry.search, None):
                first, stop = entry.prompt_length, entry.length
                yield (
                    entry.search,
                    Hypothesis(
                        prompt=tokens[:first].tolist(),
                        tokens=tokens[first:stop].tolist(),
                        logprobs=logprobs[first:stop].tolist(),
                        no_speech_prob=float(no_speech_prob),
                        frames=frames[: stop - first].tolist(),
                        seconds=time.perf_counter() - entry.admitted_at,
                        batch=entry.batch,
                    ),
                )
