"""The torch decoder: admits and retires searches at every step."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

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
from engines.whisper.decoder import Lanes
from engines.whisper.network import LoadedDecoder
from engines.whisper.rules import Rules, Sampler
from engines.whisper.search import DETECT, Hypothesis, Search
from engines.whisper.slots import Slots
from engines.whisper.tokenizer import Tokenizer

PROMPT_LANES = 64
"""Lanes beyond one for each slot, so that prompts move quickly through a full decoder."""
_WORKING_BYTES = 3 << 29
"""The CUDA context, the graphs and their activations."""


@dataclass(eq=False, kw_only=True)
class _Entry(Sequence):
    search: Search
    admitted_at: float = 0.0
    batch: int = 0
    result: Download | None = field(default=None, repr=False)


class TorchDecoder:
    """On a GPU the host runs a step ahead: it launches the next step before it learns who ended in the last.

    A step therefore decides everything on the device, and treats searches that have ended as idle.
    """

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, world: World) -> None:
        device = open_device(settings.device)
        shape, self._tokenizer, self._device = checkpoint.shape, tokenizer, device
        self._network = LoadedDecoder(checkpoint, settings, world)
        slots = settings.decoder.batch_size
        if device.type == "cuda":
            slots = world.least(min(slots, self._slots_that_fit(settings.decoder.gpu)))
        self._cache = self._network.cache(slots + 1)
        self._state = Slots(slots, shape.max_target_positions, tokenizer, device)
        self._rules = Rules(tokenizer, checkpoint.suppressed_tokens, device)
        self._sample = Sampler(tokenizer.size, device)
        self._scheduler: Scheduler[_Entry] = Scheduler(slots, slots + PROMPT_LANES)
        self._entries: dict[Search, _Entry] = {}
        self._launched: deque[tuple[list[_Entry], Download]] = deque()
        self._retired: list[_Entry] = []
        self.steps_ahead = 1 if device.type == "cuda" else 0

        self._stream = Stream(device)
        with self._stream.use():
            self._run = (
                GraphRunner(self._advance, device, slots + PROMPT_LANES, self._state.idle)
                if device.type == "cuda"
                else EagerRunner(self._advance, device)
            )
        self._warm_up()

    def add(self, search: Search) -> None:
        self._cache.check_fits(search.states)
        barrier = search.prompt.index(DETECT) if DETECT in search.prompt else 0
        self._entries[search] = _Entry(len(search.prompt), search.beam_size, barrier, search=search)
        self._scheduler.add(self._entries[search])

    def abort(self, search: Search) -> None:
        entry = self._entries.pop(search)
        if entry.result:
            self._retired.remove(entry)
        else:
            self._scheduler.remove(entry)

    def step(self) -> list[tuple[Search, Hypothesis | Exception]]:
        ready, self._retired = self._retired, []
        with self._stream.use():
            if self._scheduler:
                self._launch(self._scheduler.plan())
            while len(self._launched) > self.steps_ahead:
                self._retire(*self._launched.popleft())
        if not self.steps_ahead:
            ready, self._retired = ready + self._retired, []
        return [(entry.search, self._hypothesis(entry)) for entry in ready]

    def _warm_up(self) -> None:
        """Run the parts of a step that no graph holds: admission, beams and alignment."""
        silence = torch.zeros_like(self._cache.audio[0], device="cpu")
        prompt, bias = ([self._tokenizer.start, self._tokenizer.no_timestamps], self._state.language_bias[0].cpu())
        for width in (1, 2):
            self.add(Search(silence, len(silence), prompt, bias.numpy(), 5, 5, beam_size=width))
        while self._entries:
            self.step()

    def _slots_that_fit(self, fraction: float) -> int:
        free, total = torch.cuda.mem_get_info()
        weights, slot_bytes = self._network.nbytes, self._network.cache(1, "meta").nbytes
        slots = int(min(total * fraction - weights, free) - _WORKING_BYTES) // slot_bytes - 1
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
        logprobs = self._run(plan)

        by_width = defaultdict(list)
        for entry, lanes in plan.choosing.items():
            if entry.width > 1:
                by_width[entry.width].append([lanes, entry.slots, [entry.fed] * entry.width])
        for searches in by_width.values():
            sources, slots, positions = upload(searches, self._device).unbind(1)
            advance_beams(self._state, logprobs[sources], slots, positions[:, 0], self._tokenizer.end)
        self._launched.append((list(plan.choosing), Download(self._state.length)))

    def _advance(self, slots: Tensor, positions: Tensor) -> Tensor:
        """The step itself, which on a GPU is captured as a graph."""
        state, tokenizer = self._state, self._tokenizer
        ended = state.length[slots] > 0
        slots, positions = slots.masked_fill(ended, state.idle), positions.masked_fill(ended, 0)
        state.origins[slots, positions] = slots
        lanes = Lanes(state.tokens[slots, positions], slots, positions, state.origins[slots], state.window[slots])
        logits, queries = self._network(lanes, self._cache)
        self._cache.queries[slots, positions] = queries
        following = positions + 1

        starting = torch.where(positions == state.start_position[slots], slots, state.idle)
        state.no_speech_prob[starting] = logits.softmax(1, dtype=torch.float32)[:, tokenizer.no_speech]
        if tokenizer.multilingual:
            ids = tokenizer.language_ids
            language = (logits[:, ids.start : ids.stop] + state.language_bias[slots]).argmax(1)
            state.tokens[starting, following] = ids.start + language

        logprobs = self._rules(logits, state, slots, positions)
        tokens = self._sample(logprobs, state.temperature[slots], state.seed[slots], positions)
        choosing = torch.where((following >= state.prompt_length[slots]) & ~state.is_beam[slots], slots, state.idle)
        state.tokens[choosing, following] = tokens
        state.logprobs[choosing, following] = logprobs.gather(1, tokens[:, None])[:, 0]
        over = (tokens == tokenizer.end) | (following + 1 >= state.max_length[slots])
        state.length[choosing] = (following + 1) * over
        return logprobs

    def _retire(self, entries: list[_Entry], report: Download) -> None:
        """Free the slots of searches that have ended. Their results are copied out ahead of any reuse."""
        lengths, batch = report.wait()[0].tolist(), len(self._scheduler.running)
        for entry in entries:
            length = lengths[entry.slots[0]]
            if length and not entry.result and entry.search in self._entries:
                entry.batch, entry.result = batch, Download(*self._results(entry, length))
                self._scheduler.remove(entry)
                self._retired.append(entry)

    def _results(self, entry: _Entry, length: int) -> list[Tensor]:
        state, search, slot = self._state, entry.search, entry.slots[0]
        positions = torch.arange(entry.prompt_length - 1, length - 1, device=self._device)
        queries = self._cache.queries[state.origins[slot, positions], positions]
        attention = self._network.attention(queries, self._cache.audio[slot, : search.frames])
        return [state.tokens[slot, :length], state.logprobs[slot, :length], state.no_speech_prob[slot], attention]

    def _hypothesis(self, entry: _Entry) -> Hypothesis:
        assert entry.result
        del self._entries[entry.search]
        tokens, logprobs, no_speech_prob, attention = entry.result.wait()
        return Hypothesis(
            prompt=tokens[: entry.prompt_length].tolist(),
            tokens=tokens[entry.prompt_length :].tolist(),
            logprobs=logprobs[entry.prompt_length :].tolist(),
            no_speech_prob=float(no_speech_prob),
            attention=attention,
            seconds=time.perf_counter() - entry.admitted_at,
            batch=entry.batch,
        )
