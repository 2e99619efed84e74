"""The decoder's large tensors, allocated once."""

from torch import Tensor

from engines.ops.fp8 import RoundedAudio
from engines.ops.int8 import Int8Audio
from engines.whisper.checkpoint import Shape


class Cache:
    """Each tensor has a row for each slot."""

    def __init__(self, shape: Shape, heads: int, aligned_heads: int, slots: int, like: Tensor, precision: str) -> None:
        context, head_dim = shape.max_target_positions, shape.d_model // shape.decoder_attention_heads
        self.audio = like.new_empty(slots, shape.max_source_positions, shape.d_model)
        self.past = like.new_empty(shape.decoder_layers, slots, context, 2, heads, head_dim)
        self.queries = like.new_empty(slots, context, aligned_heads, head_dim)
        self.nbytes = self.audio.nbytes + self.past.nbytes + self.queries.nbytes
        self.rounded_audio: Int8Audio | RoundedAudio | None = None
        if precision == "int8":
            self.rounded_audio = Int8Audio()
        elif precision == "fp8":
            self.rounded_audio = RoundedAudio(self.audio)
            self.nbytes += sum(each.nbytes for each in self.rounded_audio.bytes)

    def check_fits(self, states: Tensor) -> None:
        if states.shape != self.audio.shape[1:]:
            raise ValueError(f"Encoder output of shape {tuple(states.shape)} does not fit this decoder")

    def admit(self, slot: int, states: Tensor) -> None:
        self.audio[slot].copy_(states, non_blocking=True)
        if self.rounded_audio:
            self.rounded_audio.admit(slot, self.audio[slot])
