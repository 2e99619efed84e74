"""What a step makes of its logits: the probability of no speech, the language, the next token, and the end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engines.options import MAX_BEAM_SIZE
from engines.whisper.rules import NEVER, Rules, Sampler
from engines.whisper.slots import Slots
from engines.whisper.tokenizer import Tokenizer


class Chooser:
    def __init__(self, tokenizer: Tokenizer, suppressed: Sequence[int], device: torch.device) -> None:
        self.tokenizer, self.rules = tokenizer, Rules(tokenizer, suppressed, device)
        self.sample = Sampler(tokenizer.size, device)

    def __call__(self, logits: Tensor, state: Slots, slots: Tensor, positions: Tensor) -> None:
        """A beam gets candidates, among which `advance_beams` chooses."""
        tokenizer, following = self.tokenizer, positions + 1
        if (starts := positions == state.start_position[slots]).any():
            first, starting = logits[starts], slots[starts]
            state.no_speech_prob[starting] = first.softmax(1, dtype=torch.float32)[:, tokenizer.no_speech]
            if tokenizer.multilingual:
                ids = tokenizer.language_ids
                language = (first[:, ids.start : ids.stop] + state.language_bias[starting]).argmax(1)
                state.tokens[starting, following[starts]] = ids.start + language

        logprobs = self.rules(logits, state, slots, positions)
        tokens = self.sample(logprobs, state.temperature[slots], state.seed[slots], positions)
        generating, is_beam = following >= state.prompt_length[slots], state.beam_size[slots] > 1
        choosing = torch.where(generating & ~is_beam, slots, state.idle)
        state.tokens[choosing, following] = tokens
        state.logprobs[choosing, following] = logprobs.gather(1, tokens[:, None])[:, 0]
        over = (tokens == tokenizer.end) | (following + 1 >= state.max_length[slots])
        state.length[choosing] = (following + 1) * over

        beams, logprobs = slots[generating & is_beam], logprobs[generating & is_beam]
        state.candidates[beams, 0], state.candidate_logprobs[beams, 0] = tokenizer.end, logprobs[:, tokenizer.end]
        logprobs[:, tokenizer.end] = NEVER
        state.candidate_logprobs[beams, 1:], state.candidates[beams, 1:] = logprobs.topk(MAX_BEAM_SIZE)
