"""The decoder network made ready to run: this rank's shard, with the heads that align words picked out."""

import torch
from torch import Tensor

from engines.device import dtype_of, open_device
from engines.ops.int8 import round_to_int8
from engines.ops.linear import pack_linears
from engines.ops.reference import Lanes
from engines.parallel.world import World
from engines.settings import Settings
from engines.whisper.alignment import attention_maps, first_frames
from engines.whisper.cache import Cache
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.decoder import Decoder
from engines.whisper.lone import LoneWindow
from engines.whisper.sharding import keep_own_shard, sum_over_ranks


class LoadedDecoder:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, world: World) -> None:
        device, dtype = open_device(settings.device), dtype_of(settings)
        self._shape, self._world, self._precision = checkpoint.shape, world, settings.precision
        self._module = checkpoint.load(Decoder, "decoder", device, dtype)
        keep_own_shard(self._module, world)
        self._module.tie_output()
        self.nbytes = sum(weight.nbytes for weight in self._module.parameters())
        if self._precision == "int8":
            self._module.even_out_output()
            round_to_int8(self._module)
        pack_linears(self._module, rows=8)
        sum_over_ranks(self._module, world)

        self._heads = heads = self._shape.decoder_attention_heads // world.size
        own = [
            layer * heads + head % heads for layer, head in checkpoint.alignment_heads if head // heads == world.rank
        ]
        self.aligning_heads = len(checkpoint.alignment_heads)
        """Of all ranks."""
        self._aligned_heads = [divmod(head, heads) for head in own]
        self._aligned_keys = torch.cat([each.key_weights for each in self._module.cross_attentions])[own]

    def cache(self, slots: int, device: str | None = None) -> Cache:
        like = self._aligned_keys.to(device) if device else self._aligned_keys
        return Cache(self._shape, self._heads, len(self._aligned_heads), slots, like, self._precision)

    def lone_window(self) -> LoneWindow:
        return LoneWindow(self._module.cross_attentions, self._shape.max_source_positions)

    def __call__(self, lanes: Lanes, cache: Cache, lone: LoneWindow | None = None) -> tuple[Tensor, Tensor]:
        """Each lane's logits, and its queries in the aligning heads. A single lane may attend to `lone`."""
        audio = lone.layers if lone else [cache.rounded_audio or cache.audio] * len(cache.past)
        logits, queries = self._module(lanes, cache.past, audio)
        aligning = [queries[layer][:, head, None] for layer, head in self._aligned_heads]
        return logits, torch.cat(aligning, 1) if aligning else queries[0][:, :0]

    def align(self, queries: Tensor, audio: Tensor, sizes: Tensor) -> Tensor:
        return first_frames(self._world.sum(attention_maps(queries, self._aligned_keys, audio, sizes)), sizes)
