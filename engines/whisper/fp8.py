"""Rounds the encoder's linear layers to 8 bits.

Where a frame's channels are of like size, int8 is about as quick as FP8 and has a third of its error. What comes out
of GELU is mostly tiny, and needs FP8's range. A normalised vector has a known length, which bounds that output for any
audio, so nothing is calibrated and nothing can overflow.
"""

from torch import Tensor, nn

from engines.ops.fp8 import Fp8Linear, RoundedLinear, gain_for
from engines.ops.norm import AddNorm
from engines.whisper.layers import Layer

KEPT_LAYERS = 1
"""Rounding the first layer moves the output far more than rounding any other."""


def round_to_fp8(encoder: nn.Module) -> None:
    for layer in [module for module in encoder.modules() if isinstance(module, Layer)][KEPT_LAYERS:]:
        attention, gain = layer.self_attn, gain_for(_bounds(layer.final_layer_norm, layer.fc1))
        layer.self_attn_layer_norm.rounds = layer.final_layer_norm.rounds = True
        attention.add_module("qkv", RoundedLinear(attention.qkv))
        attention.add_module("out_proj", RoundedLinear(attention.out_proj))
        layer.add_module("fc1", RoundedLinear(layer.fc1, gain))
        layer.add_module("fc2", Fp8Linear(layer.fc2, gain))


def _bounds(norm: AddNorm, linear: nn.Linear) -> Tensor:
    """The most that each output can be, by the Cauchy-Schwarz inequality. GELU makes nothing larger."""
    weight = linear.weight.float()
    reach = (weight * norm.weight).norm(dim=1) * len(norm.weight) ** 0.5
    return reach + (weight @ norm.bias.float() + linear.bias).abs()
