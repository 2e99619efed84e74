"""The FastConformer encoder, on packed rows. Attribute names are those of the checkpoint."""

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, silu

from engines.layouts import clip_numbers
from engines.ops import ops_for
from engines.ops.norm import AddNorm
from engines.parakeet.checkpoint import Shape, Weights

STRIDE = 8
"""Feature frames for each state."""
MOST_STATES = 375


class Subsampling(nn.Module):
    def __init__(self, bands: int, channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Parameter(torch.empty(10, channels))
        self.depthwise = nn.Parameter(torch.empty(2, 10, channels))
        self.pointwise = nn.ModuleList(nn.Linear(channels, channels) for _ in range(2))
        self.linear = nn.Linear(bands // STRIDE * channels, width)

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        """A convolution's weights are nine taps and a bias."""
        for stem, depthwise, pointwise in zip((self.stem, None), self.depthwise, self.pointwise, strict=True):
            present = present[:, ::2]
            x = pointwise(ops_for(x).halve(x, present, depthwise[:9], depthwise[9], stem))
        return self.linear(x.relu().flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(width, hidden, bias=False)
        self.linear2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(silu(self.linear1(x)))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.bias_u = nn.Parameter(torch.empty(heads, width // heads))
        self.bias_v = nn.Parameter(torch.empty(heads, width // heads))
        self.distance_keys = nn.Parameter(torch.empty(2 * MOST_STATES - 1, heads, width // heads))

    def forward(self, x: Tensor, clips: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, *self.bias_u.shape))
        return self.o_proj(ops_for(x).attend_by_distance(qkv, self.bias_u, self.bias_v, self.distance_keys, clips))


class Convolution(nn.Module):
    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.pointwise_conv1 = nn.Linear(width, 2 * width, bias=False)
        self.taps = nn.Parameter(torch.empty(reach, width))
        self.bias = nn.Parameter(torch.empty(width))
        self.pointwise_conv2 = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, clips: Tensor) -> Tensor:
        gated = glu(self.pointwise_conv1(x))
        return self.pointwise_conv2(ops_for(x).convolve_clips(gated, self.taps, self.bias, clips))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.hidden_size
        self.norm_feed_forward1 = nn.LayerNorm(width)
        self.feed_forward1 = FeedForward(width, shape.intermediate_size)
        self.norm_self_att = AddNorm(width)
        self.self_attn = Attention(width, shape.num_attention_heads)
        self.norm_conv = AddNorm(width)
        self.conv = Convolution(width, shape.conv_kernel_size)
        self.norm_feed_forward2 = AddNorm(width)
        self.feed_forward2 = FeedForward(width, shape.intermediate_size)
        self.norm_out = AddNorm(width)

    def forward(self, stream: Tensor, clips: Tensor) -> Tensor:
        stream, x = self.norm_self_att(stream, self.feed_forward1(self.norm_feed_forward1(stream)))
        stream, x = self.norm_conv(stream, self.self_attn(x, clips))
        stream, x = self.norm_feed_forward2(stream, self.conv(x, clips))
        return self.norm_out(stream, self.feed_forward2(x)).normed


class Encoder(nn.Module):
    """From features (rows, frames, bands + 1) to the joiner's input (rows, frames / 8, decoder width)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.subsampling = Subsampling(shape.num_mel_bins, shape.subsampling_conv_channels, shape.hidden_size)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.num_hidden_layers))
        self.encoder_projector = nn.Linear(shape.hidden_size, shape.decoder_hidden_size)

    def forward(self, features: Tensor) -> Tensor:
        present = features[..., -1]
        stream, clips = self.subsampling(features[..., :-1], present), clip_numbers(present[:, ::STRIDE] > 0)
        for layer in self.layers:
            stream = layer(stream, clips)
        return self.encoder_projector(stream)


def arranged(stored: Weights) -> Weights:
    """The checkpoint's weights, with all that is the same for any audio worked out and folded in."""
    weights = {name.removeprefix("encoder."): tensor for name, tensor in stored.items()}
    (stem, *depthwise), pointwise = (
        [[weights.pop(f"subsampling.layers.{index}.{part}") for part in ("weight", "bias")] for index in indices]
        for indices in ((0, 2, 5), (3, 6))
    )
    weights["subsampling.stem"] = _taps_and_bias(*stem)
    weights["subsampling.depthwise"] = torch.stack([_taps_and_bias(*each) for each in depthwise])
    for index, (weight, bias) in enumerate(pointwise):
        weights |= {
            f"subsampling.pointwise.{index}.weight": weight.flatten(1),
            f"subsampling.pointwise.{index}.bias": bias,
        }
    by_channel = weights["subsampling.linear.weight"].unflatten(1, (len(bias), -1))
    weights["subsampling.linear.weight"] = by_channel.mT.flatten(1)

    for layer in [name.removesuffix("norm_out.bias") for name in weights if name.endswith("norm_out.bias")]:
        own = {name.removeprefix(layer): weights.pop(name) for name in list(weights) if name.startswith(layer)}
        weights |= {layer + name: tensor for name, tensor in _arranged_layer(own).items()}
    return weights


def _taps_and_bias(weight: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([weight.flatten(1).T, bias[None]])


def _arranged_layer(weights: Weights) -> Weights:
    take = weights.pop
    for name in ("feed_forward1.linear2.weight", "feed_forward2.linear2.weight"):
        weights[name] = weights[name] / 2
    for name in ("conv.pointwise_conv1.weight", "conv.pointwise_conv2.weight"):
        weights[name] = weights[name].flatten(1)

    take("conv.norm.num_batches_tracked", None)
    gain = take("conv.norm.weight") * (take("conv.norm.running_var") + 1e-5).rsqrt()
    weights["conv.taps"] = (take("conv.depthwise_conv.weight")[:, 0].T * gain).contiguous()
    weights["conv.bias"] = take("conv.norm.bias") - take("conv.norm.running_mean") * gain

    weights["self_attn.qkv.weight"] = torch.cat([take(f"self_attn.{part}_proj.weight") for part in "qkv"])
    projection = take("self_attn.relative_k_proj.weight")
    keys = _distance_codes(len(projection)).to(projection) @ projection.T
    weights["self_attn.distance_keys"] = keys.unflatten(1, weights["self_attn.bias_u"].shape)
    return weights


def _distance_codes(width: int) -> Tensor:
    """Sines and cosines in turn, from a key that is as far before the query as can be to one as far after."""
    distances = torch.arange(MOST_STATES - 1, -MOST_STATES, -1)
    angles = distances[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
