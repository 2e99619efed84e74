"""Whisper's searches on a token source that gives nothing but tokens.

One pass of the torch network over the finished tokens adds the rest: log-probabilities, the probability of
no speech and the attention for word times. The language, the logit rules and sampling are ours too.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from engines.device import Download, open_device, upload
from engines.errors import ConfigError
from engines.ops.reference import Lanes
from engines.parallel.world import World
from engines.settings import Settings
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.network import LoadedDecoder
from engines.whisper.rules import NEVER, Rules, Sampler
from engines.whisper.search import DETECT, Hypothesis, Search
from engines.whisper.slots import Slots
from engines.whisper.tokenizer import Tokenizer
from engines.whisper.trtllm.executor import Constrain

START_UP_TOLERANCE = 0.5
"""In nats: how much less likely than torch's own choice a token may be before the backend refuses to serve."""


class TokenSource(Protocol):
    def add(self, search: Search) -> None: ...

    def abort(self, search: Search) -> None: ...

    def step(self) -> list[tuple[Search, list[int]]]: ...


class Follower:
    """A rank other than the first, whose token source works by itself. It is never given a search."""

    def __init__(self, source: TokenSource) -> None:
        self._source = source

    def add(self, search: Search) -> None:
        pass

    def abort(self, search: Search) -> None:
        pass

    def step(self) -> list[tuple[Search, Hypothesis | Exception]]:
        return []


class RescoringDecoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        settings: Settings,
        open_source: Callable[[Constrain], TokenSource],
    ) -> None:
        device = open_device(settings.device)
        self._tokenizer, self._device, self._context = tokenizer, device, checkpoint.shape.max_target_positions
        self._network = LoadedDecoder(checkpoint, settings, World())
        self._cache = self._network.cache(1)
        self._rules = Rules(tokenizer, checkpoint.suppressed_tokens, device)
        self._sample = Sampler(tokenizer.size, device)
        self._source = open_source(self._constrain)
        self._started: dict[Search, tuple[Search, float]] = {}
        """By the search that the source was given: the caller's, and when it came."""

    def add(self, search: Search) -> None:
        self._cache.check_fits(search.states)
        prompt = list(search.prompt)
        if DETECT in prompt:
            ids, at = self._tokenizer.language_ids, prompt.index(DETECT)
            logits = self._read(search.states, prompt[:at])[0][-1, ids.start : ids.stop]
            prompt[at] = ids[int((logits.float().cpu().numpy() + search.language_bias).argmax())]
        self._started[given := replace(search, prompt=prompt)] = search, time.perf_counter()
        self._source.add(given)

    def abort(self, search: Search) -> None:
        given = next(given for given, (asked, _) in self._started.items() if asked is search)
        del self._started[given]
        self._source.abort(given)

    def step(self) -> list[tuple[Search, Hypothesis | Exception]]:
        ended: list[tuple[Search, Hypothesis | Exception]] = []
        for search, tokens in self._source.step():
            batch, (asked, since) = len(self._started), self._started.pop(search)
            ended.append((asked, self._rescore(search, tokens, since, batch)))
        return ended

    def check(self, search: Search) -> None:
        """Refuse to serve unless every token of a greedy search is one that torch might have chosen."""
        self.add(search)
        while not (ended := self.step()):
            pass
        ((_, hypothesis),) = ended
        assert isinstance(hypothesis, Hypothesis)
        logprobs, _, _ = self._follow(replace(search, prompt=hypothesis.prompt), hypothesis.tokens)
        shortfall = float((logprobs.amax(1).cpu() - torch.tensor(hypothesis.logprobs)).max())
        if not shortfall <= START_UP_TOLERANCE:
            raise ConfigError(
                f"decoder_backend: tensorrt_llm chose a token {shortfall:.3g} nats less likely than torch's on the "
                f"built-in clip, and the limit is {START_UP_TOLERANCE}"
            )

    def _constrain(self, rows: list[tuple[Search, list[int]]], logits: Tensor) -> Tensor:
        """Beams get the rules' log-probabilities. Any other search is left only the token that we choose."""
        size = self._tokenizer.size
        logprobs, state, positions = self._apply_rules(rows, logits[:, :size])
        chosen = self._sample(logprobs, state.temperature[: len(rows)], state.seed[: len(rows)], positions)
        forced = torch.full_like(logprobs, NEVER).scatter_(1, chosen[:, None], 0)
        result = torch.full_like(logits, NEVER)
        result[:, :size] = torch.where(state.beam_size[: len(rows), None] > 1, logprobs, forced)
        return result

    def _apply_rules(self, rows: list[tuple[Search, list[int]]], logits: Tensor) -> tuple[Tensor, Slots, Tensor]:
        state = Slots(len(rows), self._context, self._tokenizer, self._device)
        state.assign([(search, [slot]) for slot, (search, _) in enumerate(rows)])
        histories = [np.pad(history, (0, self._context - len(history))) for _, history in rows]
        state.tokens[: len(rows)] = upload(histories, self._device)
        slots, positions = upload([range(len(rows)), [len(history) - 1 for _, history in rows]], self._device)
        return self._rules(logits, state, slots, positions), state, positions

    def _read(self, states: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The logits after each token, and the queries that align it."""
        self._cache.admit(0, states)
        ids, positions = upload([tokens, range(len(tokens))], self._device)
        zeros = torch.zeros_like(ids)
        return self._network(Lanes(ids, zeros, positions, zeros, zeros.new_zeros(1, self._context)), self._cache)

    def _follow(self, search: Search, tokens: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities from which each token came, its query, and the probability of no speech."""
        whole, first = search.prompt + tokens, len(search.prompt)
        logits, queries = self._read(search.states, whole[:-1])
        rows = [(search, whole[:length]) for length in range(first, len(whole))]
        no_speech = logits[whole.index(self._tokenizer.start)].float().softmax(0)[self._tokenizer.no_speech]
        return self._apply_rules(rows, logits[first - 1 :])[0], queries[first - 1 :], no_speech

    def _rescore(self, search: Search, tokens: list[int], since: float, batch: int) -> Hypothesis:
        tokens = [*tokens, self._tokenizer.end][: search.max_length - len(search.prompt)]
        logprobs, queries, no_speech = self._follow(search, tokens)
        sizes = upload([[len(tokens), search.frames]], self._device)
        aligned = self._network.align(queries[None], self._cache.audio[:1], sizes)
        # A near tie under the timestamp rule can fall the other way here, which would score as impossible.
        chosen = logprobs.gather(1, upload(tokens, self._device)[:, None])[:, 0].nan_to_num(neginf=-1)
        scores, no_speech_prob, (frames,) = Download(chosen, no_speech, aligned).wait()
        starts, seconds = frames[: len(tokens)].tolist(), time.perf_counter() - since
        return Hypothesis(search.prompt, tokens, scores.tolist(), float(no_speech_prob), starts, seconds, batch)
