"""`Chooser` in two Triton kernels that read the logits once, in place of some seventy that each launch or copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.launch import await_inputs, chained
from engines.options import MAX_BEAM_SIZE
from engines.whisper.choice import Chooser
from engines.whisper.rules import LATEST_FIRST_TIMESTAMP, NOISE_OFFSETS, NOISE_STRIDE
from engines.whisper.slots import Slots

_BLOCK = 2048
_NEVER, _CANDIDATES = tl.constexpr(-float("inf")), tl.constexpr(MAX_BEAM_SIZE + 1)
_LATEST_FIRST, _OFFSETS, _STRIDE = map(tl.constexpr, (LATEST_FIRST_TIMESTAMP, NOISE_OFFSETS, NOISE_STRIDE))


@triton.jit
def _log_sum_exp(x: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(x), -1e30)
    return peak + tl.log(tl.sum(tl.exp(x - peak)))


@triton.jit
def _draw(
    x: tl.tensor, id: tl.tensor, noise: tl.tensor, heat: tl.tensor, seed: tl.tensor, position: tl.tensor
) -> tuple:
    """The best score with noise added, and its index."""
    gumbel = tl.load(
        noise + (seed + position * _STRIDE) % _OFFSETS + id, tl.where(heat > 0, x, _NEVER) > _NEVER, other=0
    )
    return tl.max(x + heat * gumbel, 0, return_indices=True)


@triton.jit
def _best_after(x: tl.tensor, id: tl.tensor, last: tl.tensor, last_id: tl.tensor) -> tuple:
    """The best id after (`last`, `last_id`), with ties in order of id, and the runner-up's value."""
    x = tl.where((x < last) | ((x == last) & (id > last_id)), x, _NEVER)
    best = tl.min(id) + tl.argmax(x, 0)
    return best, tl.max(tl.where(id == best, _NEVER, x))


@triton.jit
def _sum_up_text(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    positions: tl.tensor,
    summaries: tl.tensor,
    banned: tl.tensor,
    noise: tl.tensor,
    state: tl.tuple,
    END: tl.constexpr,
    BLANK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For one block of the text tokens: its whole mass, then the mass, peak, and draw of those that are allowed."""
    prompt_length, temperature, seed = state
    block, lane = tl.program_id(0), tl.program_id(1)
    id = block * BLOCK + tl.arange(0, BLOCK)
    bans = tl.load(banned + id, id < END, other=0)
    await_inputs(CHAINED)
    slot, position = tl.load(slots + lane), tl.load(positions + lane)
    raw = tl.load(logits + lane * stride + id, id < END, other=_NEVER).to(tl.float32)
    x = tl.where((id == BLANK) & (position + 1 == tl.load(prompt_length + slot)), _NEVER, raw + bans)
    drawn, index = _draw(x, id, noise, tl.load(temperature + slot), tl.load(seed + slot), position)
    at = summaries + (lane * tl.num_programs(0) + block) * 5
    tl.store(at, _log_sum_exp(raw))
    tl.store(at + 1, _log_sum_exp(x))
    tl.store(at + 2, tl.max(x))
    tl.store(at + 3, drawn)
    tl.store(at + 4, block * BLOCK + index)


@triton.jit
def _choose(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    positions: tl.tensor,
    summaries: tl.tensor,
    banned: tl.tensor,
    noise: tl.tensor,
    asked: tl.tuple,
    progress: tl.tuple,
    idle: int,
    END: tl.constexpr,
    BLANK: tl.constexpr,
    NO_SPEECH: tl.constexpr,
    FIRST_TIMESTAMP: tl.constexpr,
    SIZE: tl.constexpr,
    LANGUAGES: tl.constexpr,
    CONTEXT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The rest of the vocabulary, which is the end, the languages, the controls and the timestamps, fits one block."""
    (
        prompt_length,
        temperature,
        seed,
        start_position,
        min_length,
        max_length,
        timestamps,
        last_opening,
        beam_size,
        language_bias,
    ) = asked
    tokens, logprobs, length, no_speech_prob, candidates, candidate_logprobs = progress
    BLOCKS: tl.constexpr = (END + BLOCK - 1) // BLOCK
    tl.static_assert(BLOCKS < 32 and SIZE - END <= BLOCK and CONTEXT <= BLOCK)
    await_inputs(CHAINED)
    lane, block, id = tl.program_id(0), tl.arange(0, 32), END + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + lane), tl.load(positions + lane)
    if slot == idle:
        return
    logits, summary, next_cell = (
        logits + lane * stride,
        summaries + (lane * BLOCKS + block) * 5,
        slot * CONTEXT + position + 1,
    )
    raw = tl.load(logits + id, id < SIZE, other=_NEVER).to(tl.float32)

    if position == tl.load(start_position + slot):
        whole = _log_sum_exp(
            tl.where(block == BLOCKS, _log_sum_exp(raw), tl.load(summary, block < BLOCKS, other=_NEVER))
        )
        tl.store(no_speech_prob + slot, tl.exp(tl.load(logits + NO_SPEECH) - whole))
        if LANGUAGES:
            language = id - END - 2
            bias = tl.load(
                language_bias + slot * LANGUAGES + language, (language >= 0) & (language < LANGUAGES), other=_NEVER
            )
            tl.store(tokens + next_cell, END + tl.argmax(raw + bias, 0))

    generated = position + 1 - tl.load(prompt_length + slot)
    if generated < 0:
        return
    past = tl.arange(0, BLOCK)
    highest = tl.max(tl.load(tokens + slot * CONTEXT + past, past <= position, other=0))
    last, timed = tl.load(tokens + next_cell - 1), tl.load(timestamps + slot) > 0
    opened = (last >= FIRST_TIMESTAMP) & (
        (tl.load(tokens + next_cell - 2, position > 0) >= FIRST_TIMESTAMP) | (generated < 2)
    )
    closed = (last >= FIRST_TIMESTAMP) & ~opened
    in_order = (id >= highest + ~closed) & ((generated > 0) | (id <= FIRST_TIMESTAMP + _LATEST_FIRST))
    unfinished = opened & (last < tl.load(last_opening + slot))
    may_end = ~unfinished & (position + 2 >= tl.load(min_length + slot))
    x = raw + tl.load(banned + id, id < SIZE, other=0)
    times = tl.where((id >= FIRST_TIMESTAMP) & in_order & timed & ~opened, x, _NEVER)
    ending = tl.max(tl.where((id == END) & may_end, x, _NEVER))

    text_blocks = tl.where(closed | ((generated == 0) & timed), 0, BLOCKS)
    due = _log_sum_exp(times) > tl.maximum(tl.max(tl.load(summary + 2, block < text_blocks, other=_NEVER)), ending)
    has_text, x = block < tl.where(due, 0, text_blocks), tl.where(id == END, tl.where(due, _NEVER, ending), times)
    mass = _log_sum_exp(tl.where(block == BLOCKS, _log_sum_exp(x), tl.load(summary + 1, has_text, other=_NEVER)))

    if tl.load(beam_size + slot) > 1:
        # The next best token is the peak of some block, so only that block is read again.
        peaks = tl.where(block == BLOCKS, tl.max(times), tl.load(summary + 2, has_text, other=_NEVER))
        value, candidate = float("inf"), END
        tl.store(candidates + slot * _CANDIDATES, END)
        tl.store(candidate_logprobs + slot * _CANDIDATES, tl.where(due, _NEVER, ending) - mass)
        for rank in range(1, tl.load(beam_size + slot) + 1):
            peak, source = tl.max(peaks, 0, return_indices=True)
            ids = tl.where(source == BLOCKS, id, source * BLOCK + past)
            allowed = (ids < END) & (ids != tl.where(generated > 0, END, BLANK))
            text = tl.load(logits + ids, allowed, other=_NEVER) + tl.load(banned + ids, allowed, other=0)
            candidate, next_peak = _best_after(tl.where(source == BLOCKS, times, text), ids, value, candidate)
            value, peaks = peak, tl.where(block == source, tl.minimum(next_peak, peak), peaks)
            tl.store(candidates + slot * _CANDIDATES + rank, candidate)
            tl.store(candidate_logprobs + slot * _CANDIDATES + rank, peak - mass)
        return

    drawn, index = _draw(x, id, noise, tl.load(temperature + slot), tl.load(seed + slot), position)
    drawn_text, best = tl.max(tl.load(summary + 3, has_text, other=_NEVER), 0, return_indices=True)
    token = tl.where(drawn_text >= drawn, tl.load(summaries + (lane * BLOCKS + best) * 5 + 4).to(tl.int32), END + index)
    tl.store(tokens + next_cell, token)
    tl.store(logprobs + next_cell, tl.load(logits + token) - mass)
    tl.store(length + slot, position + 2, (token == END) | (position + 2 >= tl.load(max_length + slot)))


class FusedChooser(Chooser):
    def __call__(self, logits: Tensor, state: Slots, slots: Tensor, positions: Tensor) -> None:
        tokenizer, lanes = self.tokenizer, len(logits)
        summaries = logits.new_empty(lanes, triton.cdiv(tokenizer.end, _BLOCK), 5, dtype=torch.float32)
        shared = (logits, logits.stride(0), slots, positions, summaries, self.rules.banned, self.sample.noise)
        sampling = (state.prompt_length, state.temperature, state.seed)
        _sum_up_text[(summaries.shape[1], lanes)](
            *shared, sampling, tokenizer.end, self.rules.blank, _BLOCK, **chained()
        )
        limits = (state.start_position, state.min_length, state.max_length, state.timestamps, state.last_opening)
        beams = (state.candidates, state.candidate_logprobs)
        _choose[(lanes,)](
            *shared,
            (*sampling, *limits, state.beam_size, state.language_bias),
            (state.tokens, state.logprobs, state.length, state.no_speech_prob, *beams),
            *(
                state.idle,
                tokenizer.end,
                self.rules.blank,
                tokenizer.no_speech,
                tokenizer.first_timestamp,
                tokenizer.size,
            ),
            *(len(tokenizer.language_ids) * tokenizer.multilingual, state.tokens.shape[1], _BLOCK),
            **chained(),
        )
