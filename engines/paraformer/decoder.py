"""The decoder network, which gives all of a clip's tokens in one pass. Attribute names are those of the checkpoint."""

from torch import Tensor, nn

from engines.paraformer.config import Config
from engines.paraformer.layers import EPSILON, Memory, attend, attention_bias


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w_1 = nn.Linear(width, hidden)
        self.norm = nn.LayerNorm(hidden, EPSILON)
        self.w_2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.norm(self.w_1(x).relu()))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.linear_q = nn.Linear(width, width)
        self.linear_k_v = nn.Linear(width, 2 * width)
        self.linear_out = nn.Linear(width, width)

    def forward(self, x: Tensor, states: Tensor, bias: Tensor) -> Tensor:
        key, value = self.linear_k_v(states).chunk(2, -1)
        return self.linear_out(attend(self.linear_q(x), key, value, self._heads, bias))


class DecoderLayer(nn.Module):
    """A feed-forward network, then a memory unless `looks_back` is None, then attention if it `attends`."""

    def __init__(self, config: Config, looks_back: int | None, attends: bool) -> None:
        super().__init__()
        width, stack = config.width, config.decoder_conf
        self._remembers, self._attends = looks_back is not None, attends
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.feed_forward = FeedForward(width, stack.linear_units)
        if looks_back is not None:
            self.norm2 = nn.LayerNorm(width, EPSILON)
            self.self_attn = nn.ModuleDict({"fsmn_block": Memory(width, stack.kernel_size, looks_back)})
        if attends:
            self.norm3 = nn.LayerNorm(width, EPSILON)
            self.src_attn = CrossAttention(width, stack.attention_heads)

    def forward(self, x: Tensor, fired: Tensor, states: Tensor, bias: Tensor) -> Tensor:
        update = self.feed_forward(self.norm1(x))
        x = x + self.self_attn["fsmn_block"](self.norm2(update), fired) if self._remembers else update
        return x + self.src_attn(self.norm3(x), states, bias) if self._attends else x


class Decoder(nn.Module):
    def __init__(self, config: Config, vocabulary: int) -> None:
        super().__init__()
        stack = config.decoder_conf
        centred, without_attention = (stack.kernel_size - 1) // 2, stack.num_blocks - stack.att_layer_num
        self.decoders = nn.ModuleList(DecoderLayer(config, stack.looks_back, True) for _ in range(stack.att_layer_num))
        self.decoders2 = nn.ModuleList(DecoderLayer(config, centred, False) for _ in range(without_attention))
        self.decoders3 = nn.ModuleList([DecoderLayer(config, None, False)])
        self.after_norm = nn.LayerNorm(config.width, EPSILON)
        self.output_layer = nn.Linear(config.width, vocabulary)

    def forward(self, x: Tensor, fired: Tensor, states: Tensor, heard: Tensor) -> Tensor:
        """Logits of (clips, tokens, vocabulary). `fired` and `heard` tell tokens and states from their padding."""
        bias = attention_bias(heard[:, None], states)
        for layer in (*self.decoders, *self.decoders2, *self.decoders3):
            x = layer(x, fired, states, bias)
        return self.output_layer(self.after_norm(x))
