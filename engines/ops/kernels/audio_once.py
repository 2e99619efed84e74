"""`attend_to_audio` in one pass over the audio, for GPUs with the shared memory to hold whole frames.

A tile of frames is scored and then mixed while it is on the chip. The heads' sums nearly fill the registers, so each
warp takes its own channels, and the warps add up their scores. That needs the explicit layouts of Triton's Gluon.
The tiles of all lanes are dealt out evenly, a run to each multiprocessor, and a second kernel joins a lane's parts.

Audio with `levels` is `Bytes`, whose rows have two plies, of a frame each. The steps are folded into the query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from engines.ops.kernels.launch import await_inputs, chained
from engines.ops.reference import Bytes

TILE, CHUNK, GROUP, WARPS = map(gl.constexpr, (16, 256, 8, 8))
"""Frames, channels and heads in one matrix product, and the warps that share it."""
_STAGES = 4
_BYTE_UNIT, _MIDDLE = gl.constexpr(2.0**24), gl.constexpr(128.0)
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1, 1], [1, 16, 8]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]))
_SOFTMAX = gl.constexpr(gl.BlockedLayout([1, 8, 1, 2], [1, 1, 16, 2], [4, 1, 1, 2], [3, 2, 1, 0]))
_PARTIAL = gl.constexpr(gl.BlockedLayout([8, 1, 2], [1, 16, 2], [4, 1, 2], [2, 1, 0]))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [8, 1], [1, 0]))
_BY_WARP = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [8, 0], [0, 8], [0, 16]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[0, 32], [0, 64], [0, 128]],
        block_bases=[],
        shape=[16, 256],
    )
)
"""A chunk of frames, as the left operand of a product in which each warp has its own channels."""


@gluon.constexpr_function
def _plain(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def _grid(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _fetch(ring: gl.tensor, audio: gl.tensor, tile: int, stop: int, FRAMES: gl.constexpr, CHUNKS: gl.constexpr) -> None:
    """The last tile starts early instead of running past the end."""
    frame, channel = _grid(TILE, CHUNK, _COPY)
    at = audio + (gl.minimum(tile * TILE, FRAMES - TILE) + frame) * (CHUNKS * CHUNK) + channel
    if tile < stop:
        for chunk in gl.static_range(CHUNKS):
            _start_copy(ring.index((tile * CHUNKS) % ring.shape[0] + chunk), at + chunk * CHUNK, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _frames_in(rows: gl.tensor, PLIES: gl.constexpr) -> tuple:
    """A byte that is widened with zeros is a subnormal fp16, which is the byte's value over `_BYTE_UNIT`."""
    if PLIES == 1:
        frames = (rows,)  # type: tuple
    else:
        low = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4240;", "=r,r", [rows], gl.float16, True, 2)
        frames = low, gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4341;", "=r,r", [rows], gl.float16, True, 2)
    return frames


@gluon.jit
def _attend_to_tiles(
    query: gl.tensor,
    audio: gl.tensor,
    steps: gl.tensor | None,
    part: gl.tensor,
    log_masses: gl.tensor,
    first: int,
    stop: int,
    scale: float,
    FRAMES: gl.constexpr,
    HEADS: gl.constexpr,
    CHUNKS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = (HEADS + GROUP - 1) // GROUP
    WIDTH: gl.constexpr = CHUNKS * CHUNK
    PLIES: gl.constexpr = 1 if steps is None else 2
    UNIT: gl.constexpr = 1.0 if steps is None else _BYTE_UNIT
    dtype: gl.constexpr = audio.dtype.element_ty
    ring = gl.allocate_shared_memory(dtype, [STAGES * CHUNKS, TILE, CHUNK], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    partials, shares = (), ()  # type: tuple, tuple
    for _ in gl.static_range(PLIES):
        partials += (gl.allocate_shared_memory(gl.float32, [4 * WARPS, TILE, GROUP], _plain(3)),)
        shares += (gl.allocate_shared_memory(dtype, [4 * TILE, GROUP], _plain(2)),)
    gains = gl.allocate_shared_memory(gl.float32, [4 * GROUP], _plain(1))
    for ahead in gl.static_range(STAGES - 1):
        _fetch(ring, audio, first + ahead, stop, FRAMES, CHUNKS)

    QUERY: gl.constexpr = gl.DotOperandLayout(1, _SCORES, 2)
    warp, within = _grid(WARPS, CHUNK // WARPS, gl.SliceLayout(2, QUERY))
    head = gl.arange(0, GROUP, gl.SliceLayout(0, gl.SliceLayout(1, QUERY)))[None, :][:, None, :]
    own = (warp * (CHUNK // WARPS) + within)[:, :, None]
    query += own + head * WIDTH
    queries, sums = (), ()  # type: tuple, tuple
    for chunk in gl.static_range(CHUNKS):
        for group in gl.static_range(GROUPS):
            q = gl.load(query + group * GROUP * WIDTH + chunk * CHUNK, head < HEADS - group * GROUP, 0)
            queries += (q if steps is None else q * gl.load(steps + own + chunk * CHUNK),)
            sums += (gl.zeros([CHUNK, GROUP], gl.float32, _SUMS),)

    BY_FRAME: gl.constexpr = gl.SliceLayout(1, _SOFTMAX)
    frame = gl.arange(0, TILE, gl.SliceLayout(0, gl.SliceLayout(2, BY_FRAME)))[None, :][:, :, None]
    peak = gl.full([4, GROUP], -float("inf"), gl.float32, gl.SliceLayout(1, BY_FRAME))
    mass = gl.zeros([4, TILE, GROUP], gl.float32, BY_FRAME)
    for tile in range(first, stop):
        async_copy.wait_group(STAGES - 2)
        _fetch(ring, audio, tile + STAGES - 1, stop, FRAMES, CHUNKS)
        slot = tile % STAGES * CHUNKS
        scores = (gl.zeros([WARPS, TILE, GROUP], gl.float32, _SCORES),) * (GROUPS * PLIES)
        for chunk in gl.static_range(CHUNKS):
            x = ring.index(slot + chunk).load(_BY_WARP).reshape([TILE, WARPS, CHUNK // WARPS]).permute([1, 0, 2])
            xs = _frames_in(gl.convert_layout(x, gl.DotOperandLayout(0, _SCORES, 2), assert_trivial=True), PLIES)
            added = ()  # type: tuple
            for each in gl.static_range(GROUPS * PLIES):
                added += (mma_v2(xs[each // GROUPS], queries[chunk * GROUPS + each % GROUPS], scores[each]),)
            scores = added
        for group in gl.static_range(GROUPS):
            for ply in gl.static_range(PLIES):
                partials[ply].slice(group * WARPS, WARPS).store(scores[ply * GROUPS + group])

        totals = ()  # type: tuple
        for ply in gl.static_range(PLIES):
            whole = partials[ply].load(_PARTIAL).reshape([4, WARPS, TILE, GROUP])
            total = gl.sum(gl.convert_layout(whole, _SOFTMAX, assert_trivial=True), 1) * (scale * 1.442695041 * UNIT)
            totals += (gl.where(frame >= (tile + 1) * TILE - FRAMES, total, -float("inf")),)
        new_peak = gl.maximum(peak, gl.max(gl.maximum(totals[0], totals[PLIES - 1]), 1))
        decay, peak = gl.exp2(peak - new_peak), new_peak
        mass *= decay[:, None, :]
        for ply in gl.static_range(PLIES):
            weights = gl.exp2(totals[ply] - peak[:, None, :]).to(dtype)
            mass += weights
            shares[ply].store(weights.reshape([4 * TILE, GROUP]))
        gains.store(decay.reshape([4 * GROUP]))

        mixed = ()  # type: tuple
        for chunk in gl.static_range(CHUNKS):
            xs = _frames_in(ring.index(slot + chunk).permute([1, 0]).load(gl.DotOperandLayout(0, _SUMS, 2)), PLIES)
            for group in gl.static_range(GROUPS):
                gain = gains.slice(group * GROUP, GROUP).load(gl.SliceLayout(0, _SUMS))
                mix = sums[chunk * GROUPS + group] * gain[None, :]
                for ply in gl.static_range(PLIES):
                    share = shares[ply].slice(group * TILE, TILE).load(gl.DotOperandLayout(1, _SUMS, 2))
                    mix = mma_v2(xs[ply], share, mix)
                mixed += (mix,)
        sums = mixed

    total_mass = gl.sum(mass, 1)
    gains.store((UNIT / total_mass).reshape([4 * GROUP]))
    log_mass = (peak + gl.log2(total_mass)).reshape([4 * GROUP])
    gl.store(log_masses + gl.arange(0, 4 * GROUP, log_mass.type.layout), log_mass)
    channel, row = _grid(CHUNK, GROUP, _SUMS)
    for group in gl.static_range(GROUPS):
        gain = gains.slice(group * GROUP, GROUP).load(gl.SliceLayout(0, _SUMS))
        for chunk in gl.static_range(CHUNKS):
            at = part + (group * WIDTH + chunk * CHUNK + channel) * GROUP + row
            mix = sums[chunk * GROUPS + group] * gain[None, :]
            gl.store(at, (mix if steps is None else mix - _MIDDLE).to(dtype))


@gluon.jit(do_not_specialize=["lanes"])
def _attend_in_parts(
    query: gl.tensor,
    audio: gl.tensor,
    levels: gl.tensor | None,
    windows: gl.tensor,
    parts: gl.tensor,
    log_masses: gl.tensor,
    spans: gl.tensor,
    lanes: int,
    scale: float,
    FRAMES: gl.constexpr,
    HEADS: gl.constexpr,
    CHUNKS: gl.constexpr,
    STAGES: gl.constexpr,
    LANES: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """`spans` gets each lane's first part and the number of its parts."""
    TILES: gl.constexpr = (FRAMES + TILE - 1) // TILE
    WIDTH: gl.constexpr = CHUNKS * CHUNK
    await_inputs(CHAINED)
    every_lane = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [WARPS], [0]))
    live = gl.load(windows + every_lane, every_lane < lanes, -1) >= 0
    live_so_far = gl.associative_scan(live.to(gl.int32), 0, _add)
    tiles, program = gl.max(live_so_far) * TILES, gl.program_id(0)
    run = gl.cdiv(tiles, gl.num_programs(0))
    at, end = program * run, gl.minimum((program + 1) * run, tiles)
    while at < end:
        rank = at // TILES
        lane, part = gl.sum((live_so_far <= rank).to(gl.int32)), program + rank
        first, stop = at - rank * TILES, gl.minimum(end - rank * TILES, TILES)
        if first == 0:
            gl.store(spans + 2 * lane, part)
            gl.store(spans + 2 * lane + 1, (at + TILES - 1) // run - program + 1)
        window = gl.load(windows + lane)
        _attend_to_tiles(
            query + lane * HEADS * WIDTH,
            audio + window * FRAMES * WIDTH,
            None if levels is None else levels + window * 2 * WIDTH,
            parts + part * ((HEADS + GROUP - 1) // GROUP * GROUP * WIDTH),
            log_masses + part * 4 * GROUP,
            first,
            stop,
            scale,
            FRAMES,
            HEADS,
            CHUNKS,
            STAGES,
        )
        at += stop - first


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@triton.jit
def _join_parts(
    parts: tl.tensor,
    log_masses: tl.tensor,
    spans: tl.tensor,
    levels: tl.tensor | None,
    windows: tl.tensor,
    result: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    group, lane, row = tl.program_id(1), tl.program_id(2), tl.arange(0, GROUP)
    channel, head = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None], group * GROUP + row[None, :]
    start, count, window = tl.load(spans + 2 * lane), tl.load(spans + 2 * lane + 1), tl.load(windows + lane)
    peak, mass = tl.full((1, GROUP), -float("inf"), tl.float32), tl.zeros((1, GROUP), tl.float32)
    mix = tl.zeros((CHANNELS, GROUP), tl.float32)
    for first in range(0, tl.where(window < 0, 0, count), PARTS):
        part = start + first + tl.arange(0, PARTS)[:, None, None]
        log_mass = tl.load(log_masses + part * 4 * GROUP + head, part < start + count, other=-float("inf"))
        at = ((part * tl.num_programs(1) + group) * WIDTH + channel) * GROUP + row
        sums = tl.load(parts + at, part < start + count, other=0)
        new_peak = tl.maximum(peak, tl.max(log_mass, 0))
        gain, decay, peak = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak), new_peak
        mix, mass = mix * decay + tl.sum(sums * gain, 0), mass * decay + tl.sum(gain, 0)
    mix /= mass
    if levels is not None:
        steps = levels + tl.maximum(window, 0) * 2 * WIDTH + channel
        mix = mix * tl.load(steps) + tl.load(steps + WIDTH)
    tl.store(result + (lane * HEADS + head) * WIDTH + channel, mix, (head < HEADS) & (window >= 0))


def attend(query: Tensor, audio: Tensor, windows: Tensor, scale: float, copy: Bytes | None = None) -> Tensor:
    audio, levels = (copy.pairs.view(torch.float16), copy.levels) if copy else (audio, None)
    lanes, heads, width = query.shape
    programs, groups = torch.cuda.get_device_properties().multi_processor_count, triton.cdiv(heads, GROUP.value)
    parts = query.new_empty(programs + lanes, groups, width, GROUP.value)
    log_masses = query.new_empty(programs + lanes, 4 * GROUP.value, dtype=torch.float32)
    spans, result = query.new_empty(lanes, 2, dtype=torch.int32), torch.empty_like(query)
    _attend_in_parts[(programs,)](
        *(query, audio, levels, windows, parts, log_masses, spans, lanes, scale),
        *(audio.shape[1], heads, width // CHUNK.value, _STAGES, max(256, triton.next_power_of_2(lanes))),
        num_warps=WARPS.value,
        **chained(),
    )
    at_once, channels = (128, 16) if lanes <= 2 else (16, 64) if lanes <= 32 else (2, 256)
    _join_parts[(width // channels, groups, lanes)](
        parts, log_masses, spans, levels, windows, result, heads, width, at_once, channels, **chained()
    )
    return result
