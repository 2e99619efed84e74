"""Whisper's logit rules and the choice of the next token, for all lanes at once and with no branches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engines.whisper.slots import Slots
from engines.whisper.tokenizer import TIME_STEP, Tokenizer

NEVER = -torch.inf
LATEST_FIRST_TIMESTAMP = round(1.0 / TIME_STEP)
NOISE_OFFSETS, NOISE_STRIDE = 1_000_003, 618_041


class Rules:
    def __init__(self, tokenizer: Tokenizer, suppressed: Sequence[int], device: torch.device) -> None:
        self._tokenizer = tokenizer
        (self.blank,) = tokenizer.encode(" ")
        banned = torch.zeros(tokenizer.size)
        banned[[*suppressed, *range(tokenizer.start, tokenizer.first_timestamp)]] = NEVER
        self.banned = banned.to(device)
        self._timestamp_ids = torch.arange(tokenizer.first_timestamp, tokenizer.size, device=device)

    def __call__(self, logits: Tensor, state: Slots, slots: Tensor, positions: Tensor) -> Tensor:
        """Log-probabilities over the tokens that may come next."""
        end, first_timestamp = self._tokenizer.end, self._tokenizer.first_timestamp
        logits = logits + self.banned
        history, timed = state.tokens[slots], state.timestamps[slots] > 0
        generated = positions + 1 - state.prompt_length[slots]
        opening = generated == 0

        # Timestamps come in pairs: one closes a segment and the next opens another, unless the text ends.
        last_two = history.gather(1, torch.stack([positions, (positions - 1).clamp(min=0)], 1))
        after_timestamp, after_two = (last_two >= first_timestamp).unbind(1)
        opened = after_timestamp & (after_two | (generated < 2))
        closed = after_timestamp & ~opened
        # Times never go back, and a segment is never empty. Timestamps have the highest ids.
        earliest = history.amax(1) + ~closed
        latest = torch.where(opening, first_timestamp + LATEST_FIRST_TIMESTAMP, self._tokenizer.size)
        in_order = (self._timestamp_ids >= earliest[:, None]) & (self._timestamp_ids <= latest[:, None])
        logits[:, first_timestamp:].masked_fill_(~(in_order & (timed & ~opened)[:, None]), NEVER)

        logits[:, self.blank].masked_fill_(opening, NEVER)
        # Whisper may open a last segment and stop, to leave it to the next window. Ours end at a pause.
        unfinished = opened & (last_two[:, 0] < state.last_opening[slots])
        logits[:, end].masked_fill_(unfinished | (positions + 2 < state.min_length[slots]), NEVER)
        no_text = closed | (opening & timed)
        best_text = logits[:, :end].amax(1).masked_fill_(no_text, NEVER)
        # A timestamp comes next if all of them together are likelier than any other token.
        due = logits[:, first_timestamp:].logsumexp(1) > torch.maximum(best_text, logits[:, end])
        logits[:, :end].masked_fill_((no_text | due)[:, None], NEVER)
        logits[:, end].masked_fill_(due, NEVER)
        return logits.log_softmax(1)


class Sampler:
    """Greedy at temperature 0. Otherwise a draw that depends on the seed and position, never on the batch."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        uniform = torch.rand(NOISE_OFFSETS + vocabulary, generator=torch.Generator().manual_seed(0))
        gumbel = -(-uniform.clamp(min=1e-9).log()).log()
        self.noise = gumbel.to(device).unfold(0, vocabulary, 1)

    def __call__(self, logprobs: Tensor, temperature: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
        noise = self.noise[(seed + positions * NOISE_STRIDE) % NOISE_OFFSETS]
        return torch.addcmul(logprobs, noise, temperature[:, None]).argmax(1)
