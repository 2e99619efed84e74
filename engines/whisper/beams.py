"""One step of beam search, on the device. Beams swap histories; their cached keys and values stay put."""

import torch
from torch import Tensor

from engines.whisper.slots import Slots


def advance_beams(state: Slots, sources: Tensor, slots: Tensor, positions: Tensor, end: int) -> None:
    """Extend searches of equal width by a token each.

    slots: (searches, width). sources: likewise, the slots that hold their candidates.
    positions: (searches,), where the new tokens go.
    A search ends once `width` beams have ended. The best of them by mean log-probability is its result.
    """
    width = slots.shape[1]
    slots = torch.where(state.length[slots] > 0, state.idle, slots)
    first, scores = slots[:, 0], state.score[slots]

    end_logprobs = state.candidate_logprobs[sources, 0]
    top_logprobs, top_tokens = (table[sources, 1 : width + 1] for table in (state.candidate_logprobs, state.candidates))
    new_scores, picks = (scores[..., None] + top_logprobs).flatten(1).topk(width)

    # A beam ends if its end token beats the last beam that goes on.
    end_scores = scores + end_logprobs
    ends = end_scores > new_scores[:, -1:]
    end_score, ender = end_scores.max(1, keepdim=True)
    mean = end_score[:, 0] / (positions - state.prompt_length[first]).clamp(min=1)
    best, none_yet = state.best_row(first), state.ended_beams[first] == 0
    keep = torch.where(ends.any(1) & (none_yet | (mean > state.score[best])), best, state.idle)
    ended = slots.gather(1, ender)[:, 0]
    _extend(state, ended, keep, positions, torch.full_like(ended, end), end_logprobs.gather(1, ender)[:, 0])
    state.score[keep], state.length[keep] = mean, positions + 1
    state.ended_beams[first] += ends.sum(1)

    tokens, token_logprobs = top_tokens.flatten(1).gather(1, picks), top_logprobs.flatten(1).gather(1, picks)
    _extend(state, slots.gather(1, picks // width), slots, positions[:, None], tokens, token_logprobs)
    state.score[slots] = new_scores

    # The result goes to the first slot, as for any other search. If no beam ended, the leading one stays.
    count = state.ended_beams[first]
    over = (count >= width) | (positions + 1 >= state.max_length[first])
    _copy(state, best, torch.where(over & (count > 0), first, state.idle))
    length = torch.where(count > 0, state.length[best], positions + 1)
    state.length[slots] = (length * over)[:, None]


def _copy(state: Slots, source: Tensor, target: Tensor) -> None:
    for table in (state.tokens, state.logprobs, state.origins):
        table[target] = table[source]


def _extend(state: Slots, source: Tensor, target: Tensor, at: Tensor, token: Tensor, logprob: Tensor) -> None:
    _copy(state, source, target)
    state.tokens[target, at], state.logprobs[target, at] = token, logprob
