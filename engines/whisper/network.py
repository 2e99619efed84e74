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
        self._aligned_heads = torch.tensor(own, dtype=torch.int64, device=device)
        self._aligned_keys = self._module.key_weights()[self._aligned_heads]

    def cache(self, slots: int, device: str | None = None) -> Cache:
        like = self._aligned_keys.to(device) if device else self._aligned_keys
        return Cache(self._shape, self._heads, len(self._aligned_heads), slots, like, self._precision)

    def __call__(self, lanes: Lanes, cache: Cache) -> tuple[Tensor, Tensor]:
        """Each lane's logits, and its queries in the aligning heads."""
        logits, queries = self._module(lanes, cache.past, cache.rounded_audio or cache.audio)
        return logits, queries[:, self._aligned_heads]

    def align(self, queries: Tensor, audio: Tensor, sizes: Tensor) -> Tensor:
        return first_frames(self._world.sum(attention_maps(queries, self._aligned_keys, audio, sizes)), sizes)
