"""TensorRT-LLM's Executor as a source of tokens: a decoder-only engine, fed with encoder output."""

import os
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engines.options import MAX_BEAM_SIZE
from engines.parallel.world import World
from engines.whisper.search import Search

type Constrain = Callable[[list[tuple[Search, list[int]]], Tensor], Tensor]
"""From each row's search and tokens so far, and the rows' logits, to the logits to choose from."""

_CROSS_ATTENTION_SHARE = 0.7


class Executor:
    """Made on every rank. Rank 0 takes the searches and runs the logit rules, and the others follow it."""

    def __init__(self, folder: Path, gpu_fraction: float, end: int, world: World, constrain: Constrain) -> None:
        os.environ.setdefault("TLLM_LOG_LEVEL", "ERROR")  # Or it warns, for each token, that no mask was given.
        from tensorrt_llm.bindings import executor as api

        self._api, self._end, self._constrain = api, end, constrain
        self._ids = count()
        self._waiting: deque[Search] = deque()
        self._running: dict[int, tuple[Search, int]] = {}
        """By our id: the search, and the Executor's id. It stays here until the Executor has answered."""
        self._known: dict[int, Search] = {}
        self._aborted: set[Search] = set()
        self._failure: Exception | None = None

        free, total = torch.cuda.mem_get_info()
        engine_bytes = (folder / f"rank{world.rank}.engine").stat().st_size
        budget = total * gpu_fraction - torch.cuda.memory_reserved() - 2 * engine_bytes
        cache = api.KvCacheConfig(
            enable_block_reuse=False,  # Equal prompts have different keys for different audio.
            free_gpu_memory_fraction=min(0.9, max(0.05, budget / free)),
            cross_kv_cache_fraction=_CROSS_ATTENTION_SHARE,
        )
        rules = api.LogitsPostProcessorConfig(processor_batched=self._process_logits, replicate=False)
        config = api.ExecutorConfig(
            max_beam_width=MAX_BEAM_SIZE, kv_cache_config=cache, logits_post_processor_config=rules
        )
        self._executor = api.Executor(folder, api.ModelType.DECODER_ONLY, config)
        if world.rank:  # On a follower, shutdown is the call that runs until the leader stops.
            threading.Thread(target=self._executor.shutdown, daemon=True).start()

    def add(self, search: Search) -> None:
        self._waiting.append(search)

    def abort(self, search: Search) -> None:
        if search in self._waiting:
            self._waiting.remove(search)
        for running, request_id in self._running.values():
            if running is search:
                self._aborted.add(search)
                self._executor.cancel_request(request_id)

    def step(self) -> list[tuple[Search, list[int]]]:
        """Each ended search's best tokens, without the end token."""
        # Version 1.2 can crash if searches of different widths are in flight together.
        while self._waiting and all(
            other.beam_size == self._waiting[0].beam_size for other, _ in self._running.values()
        ):
            self._enqueue(self._waiting.popleft())
        responses, ended = self._executor.await_responses(timeout=timedelta(milliseconds=2)), []
        if self._failure:
            raise self._failure
        for response in responses:
            if response.has_error():  # The ranks may now be out of step, so the whole group must be replaced.
                raise RuntimeError(f"TensorRT-LLM: {response.error_msg}")
            if response.result.is_final:
                search, _ = self._running.pop(response.client_id)
                del self._known[response.client_id]
                if search in self._aborted:
                    self._aborted.remove(search)
                else:
                    ended.append((search, [id for id in response.result.output_token_ids[0] if id != self._end]))
        return ended

    def _enqueue(self, search: Search) -> None:
        api, id = self._api, next(self._ids)
        beams = {"beam_width": search.beam_size, "length_penalty": 1.0, "early_stopping": 1}
        request = api.Request(
            input_token_ids=search.prompt,
            max_tokens=search.max_length - len(search.prompt),
            sampling_config=api.SamplingConfig(**beams if search.beam_size > 1 else {"top_k": 1}),
            output_config=api.OutputConfig(exclude_input_from_output=True),
            end_id=self._end,
            pad_id=self._end,
            client_id=id,
            logits_post_processor_name=api.Request.BATCHED_POST_PROCESSOR_NAME,
            encoder_input_features=search.states.contiguous(),
            encoder_output_length=len(search.states),
        )
        self._known[id] = search  # Before the Executor's thread can ask for it.
        self._running[id] = search, self._executor.enqueue_request(request)

    def _process_logits(
        self, _: Any, logits: list[Tensor], tokens: list[list[list[int]]], stream: int, ids: list[int]
    ) -> None:
        """Called on the Executor's thread. Each request's logits are (1, beams, padded vocabulary)."""
        try:
            with torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                rows = [(self._known[id], history) for id, beams in zip(ids, tokens, strict=True) for history in beams]
                constrained = self._constrain(rows, torch.cat([each[0] for each in logits]))
                for each, replacement in zip(
                    logits, constrained.split([each.shape[1] for each in logits]), strict=True
                ):
                    each[0].copy_(replacement)
        except Exception as error:
            self._failure = error
