"""Whisper's encoder."""

from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu

from engines.ops.attention import FullAttention
from engines.ops.linear import embedding
from engines.ops.norm import AddNorm
from engines.whisper.checkpoint import Shape
from engines.whisper.layers import Layer


def _channels_last(_: nn.Module, weights: dict[str, Tensor], at: str, *_rest: object) -> None:
    weights[f"{at}weight"] = weights[f"{at}weight"].mT.contiguous().mT


class FrameConv(nn.Conv1d):
    """Keeps a frame's channels together, as cuDNN and the layers want them. Conv1d would copy to and fro."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride)
        self.register_load_state_dict_pre_hook(_channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x[:, :, None], self.weight[:, :, None], self.bias, (1, *self.stride), (0, 1))[:, :, 0]


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.attend = FullAttention(self.self_attn.head_dim)

    def forward(self, stream: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        stream, x = self.self_attn_layer_norm(stream, update)
        mixed = self.attend(self.self_attn.project(x))
        stream, x = self.final_layer_norm(stream, self.self_attn.out_proj(mixed))
        return stream, self.feed_forward(x)


class Encoder(nn.Module):
    """From log-mel features (batch, bands, 3000) to states (batch, 1500, width)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.d_model
        self.conv1 = FrameConv(shape.num_mel_bins, width, stride=1)
        self.conv2 = FrameConv(width, width, stride=2)
        self.embed_positions = embedding(shape.max_source_positions, width)
        self.layers = nn.ModuleList(
            EncoderLayer(width, shape.encoder_attention_heads, shape.encoder_ffn_dim)
            for _ in range(shape.encoder_layers)
        )
        self.layer_norm = AddNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        stream = gelu(self.conv2(gelu(self.conv1(features)))).transpose(1, 2).contiguous()
        update = self.embed_positions.weight.expand_as(stream)
        for layer in self.layers:
            stream, update = layer(stream, update)
        return self.layer_norm(stream, update).normed
