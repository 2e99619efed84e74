"""Rounds the encoder's linear layers to FP8.

Whisper's activations have outliers, but a normalised vector has a known length. That bounds what follows a norm
for any audio, so nothing is calibrated and nothing can overflow. FP8 spans enough octaves to spare the slack.
"""

from torch import Tensor, nn

from engines.ops.fp8 import FP8, Fp8Linear, gain_for
from engines.ops.norm import AddNorm
from engines.whisper.layers import Layer

KEPT_LAYERS = 1
"""Rounding the first layer moves the output far more than rounding any other."""


def round_to_fp8(encoder: nn.Module) -> None:
    for layer in [module for module in encoder.modules() if isinstance(module, Layer)][KEPT_LAYERS:]:
        attention = layer.self_attn
        # Attention averages the values, and GELU makes nothing larger.
        mixed = gain_for(_bounds(layer.self_attn_layer_norm, attention.qkv).chunk(3)[2])
        hidden = gain_for(_bounds(layer.final_layer_norm, layer.fc1))
        attention.add_module("qkv", Fp8Linear(attention.qkv, _emit_fp8(layer.self_attn_layer_norm)))
        attention.add_module("out_proj", Fp8Linear(attention.out_proj, mixed))
        layer.add_module("fc1", Fp8Linear(layer.fc1, _emit_fp8(layer.final_layer_norm), hidden))
        layer.add_module("fc2", Fp8Linear(layer.fc2, hidden))


def _bounds(norm: AddNorm, linear: nn.Linear) -> Tensor:
    """The most that each output can be, by the Cauchy-Schwarz inequality."""
    weight = linear.weight.float()
    reach = (weight * norm.weight).norm(dim=1) * len(norm.weight) ** 0.5
    return reach + (weight @ norm.bias.float() + linear.bias).abs()


def _emit_fp8(norm: AddNorm) -> float:
    gain = gain_for(norm.weight.float().abs() * len(norm.weight) ** 0.5 + norm.bias.abs())
    norm.weight.data, norm.bias.data, norm.normed_dtype = norm.weight * gain, norm.bias * gain, FP8
    return gain
