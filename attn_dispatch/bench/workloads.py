"""The standard workloads, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attn_dispatch.bench.shapes import (
    BlockSparse,
    Floyd,
    Shape,
    SlidingChunk,
    SlidingTile,
    SmoothVideo,
    SplitK,
)

FORWARD = "forward"
TRAIN = "train"
"""Forward plus backward."""
REPLAY = "replay"
"""The forward, replayed from a CUDA graph."""
TRAIN_REPLAY = "train-replay"
"""Forward plus backward, replayed from a CUDA graph."""
TRAINING = (TRAIN, TRAIN_REPLAY)
HOST = "host"
HOST_GRAD = "host-grad"
"""Host time of one forward call, without and with inputs that require gradients."""

SECONDS_PER_ROW = 0.1
# A long step reaches the card's power limit, and its time settles only with the clock.
_VIDEO_SECONDS, _VIDEO_SECONDS_IN_TURNS = 0.4, 1.0


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    peers: tuple[str, ...] = ()
    modes: tuple[str, ...] = (FORWARD, TRAIN)
    turns: bool = False
    """Asks for `in_turns`, which a dense yardstick implies."""
    seconds: float = SECONDS_PER_ROW
    """How long each row is repeated, unless the user says."""

    @property
    def op(self) -> str:
        return self.shape.spec.name

    @property
    def in_turns(self) -> bool:
        """Whether its contenders take turns in one process, so that all meet the same clock."""
        return self.turns or any(peer in DENSE for peer in self.peers)

    def variant(self, suffix: str, peers: tuple[str, ...] = (), **changes: Any) -> Workload:
        shape = replace(self.shape, **changes)
        return replace(self, name=f"{self.name}-{suffix}", shape=shape, peers=peers)


# Yardsticks: timed like contenders, but they do not compute the workload's result.
NO_OP = "no-op"
BARE_KERNEL = "kernel"
KERNEL_WITH_OUTPUTS = "kernel+outputs"
DENSE_CUDNN = "dense-cudnn"
DENSE_CPU = "dense-sdpa"
DENSE = (DENSE_CUDNN, DENSE_CPU)
"""Unmasked attention on the same tensors. It does more work, so rates are compared, not times."""
SIXTEEN_BITS = "16-bit"
"""Our own automatic choice without `allow_8bit`."""
YARDSTICKS = (NO_OP, BARE_KERNEL, KERNEL_WITH_OUTPUTS, *DENSE, SIXTEEN_BITS)
CUDNN_FP8 = "cudnn-fp8"

COMPILED_FLOYDNET = ("floydnet-compiled",)
FLOYDNET = ("floydnet", *COMPILED_FLOYDNET)
BLOCK_LISTS = ("cudnn-sparse", "fa4")
VSA = ("fastvideo-sm90", "fastvideo-triton", "flex", *BLOCK_LISTS, "cudnn-kpage")
STA = ("fastvideo-sm90", "flex", *BLOCK_LISTS)
FLEX_ORDERS = ("flex", "flex-chunked")
DECODERS = ("xformers", "cudnn-sdpa")
MASKED_SDPA = ("masked-sdpa",)

_TSP200 = Workload("tsp200", Floyd(heads=6, n=200), (*FLOYDNET, NO_OP))
_FLOYD = (
    Workload("npu-shape", Floyd(n=256, rows=16), (*FLOYDNET, NO_OP)),
    Workload("tsp100", Floyd(heads=6, n=100), (*FLOYDNET, NO_OP)),
    _TSP200,
    Workload("molecules", Floyd(batch=48, heads=4, n=40), (*FLOYDNET, NO_OP)),
    Workload("n512", Floyd(heads=6, n=512), FLOYDNET),
    Workload("n1024", Floyd(heads=6, n=1024), modes=(TRAIN,)),
    _TSP200.variant("padded", padded=True),
    _TSP200.variant("dropout", (*FLOYDNET, NO_OP), dropout=0.15),
    _TSP200.variant("fp32", (*FLOYDNET, NO_OP), dtype="fp32"),
)

# Called eagerly, small graphs mostly measure the host.
_N256, _N53 = Floyd(heads=6, n=256), Floyd(batch=48, heads=4, n=53)
_FLOYD_REPLAYED = tuple(
    Workload(f"{name}-replayed", shape, peers, (REPLAY, TRAIN_REPLAY), turns=True)
    for name, shape, peers in (
        ("n24", Floyd(batch=256, heads=4, n=24), COMPILED_FLOYDNET),
        ("molecules", Floyd(batch=48, heads=4, n=40), COMPILED_FLOYDNET),
        ("tsp200", _TSP200.shape, COMPILED_FLOYDNET),
        ("tsp200-bias", Floyd(heads=6, n=200, bias=True), COMPILED_FLOYDNET),
        ("n256-fp16", replace(_N256, dtype="fp16"), COMPILED_FLOYDNET),
        ("n256-d128", replace(_N256, heads=4, head_size=128), COMPILED_FLOYDNET),
        ("n53", _N53, ()),
        ("n53-lengths", replace(_N53, min_nodes=10), ()),
    )
)

SWEEP = "floyd_sweep"
"""The op that the rows of `benchmarks/floyd_sweep.py` are filed under."""
SWEEP_NODES = (16, 24, 33, 48, 64, 80, 128, 200)
SWEEP_HEAD_SIZES = (32, 64, 128)
FP16_SWEEP = (16, 72, 200), (16, 128)
"""Nodes and head sizes: the ends of the range, and where tiles hold the most padding."""
# About the pairs of nodes in FloydNet's own batches.
_SWEEP_PAIRS = 2**16


def sweep_workload(nodes: int, head_size: int, dtype: str = "bf16") -> Workload:
    shape = Floyd(max(1, _SWEEP_PAIRS // nodes**2), 4, head_size, dtype, nodes)
    name = f"n{nodes}-d{head_size}-{dtype}"
    return Workload(name, shape, COMPILED_FLOYDNET, (TRAIN_REPLAY,), turns=True)


_video = partial(Workload, seconds=_VIDEO_SECONDS)
_BLOCK_SPARSE = (
    Workload(
        "small",
        BlockSparse(heads=16, head_size=128, blocks=53, top_k=6, min_keys=16),
        (*VSA, NO_OP),
    ),
    _video("480p", BlockSparse(heads=12, head_size=128, blocks=364, top_k=73), VSA),
    _video("720p", BlockSparse(heads=40, head_size=128, blocks=1200, top_k=120), VSA),
    _video("smooth", SmoothVideo(heads=12, head_size=128, canvas=(21, 30, 52), top_k=125), VSA),
)

_WAN = SlidingTile(batch=2, heads=24, head_size=128, canvas=(18, 48, 80), tile=(6, 8, 8))
_HUNYUAN_HEADS = {(5, 3, 3): 10, (1, 6, 10): 7, (3, 3, 5): 4, (5, 1, 10): 2, (5, 6, 1): 1}
_HUNYUAN_WINDOWS = tuple(window for window, count in _HUNYUAN_HEADS.items() for _ in range(count))
_TILE_ORDER = (
    _video("wan-a", replace(_WAN, windows=((3, 3, 5),)), STA),
    _video("wan-b", replace(_WAN, windows=((3, 1, 10),)), STA),
    _video(
        "hunyuan",
        replace(_WAN, batch=1, canvas=(30, 48, 80), text=256, windows=_HUNYUAN_WINDOWS),
        STA,
    ),
)

# The models' default sizes, which no tile of a multiple of 64 tokens divides.
_MODEL = SlidingTile(head_size=128, tile=(4, 8, 8), order="raster", heads_inside=True)
_480P = replace(_MODEL, heads=12, canvas=(21, 30, 52))
_720P = replace(_MODEL, tile=(6, 8, 8), windows=((3, 3, 5),))
_COGVIDEOX = replace(_MODEL, heads=48, head_size=64, canvas=(13, 30, 45), text=226, text_first=True)
_ON_PADDED_TILES = (*BLOCK_LISTS, "cudnn-kpage", DENSE_CUDNN)
_REAL_VIDEO = tuple(
    Workload(
        name,
        shape,
        (DENSE_CUDNN,) if name.endswith("full") else _ON_PADDED_TILES,
        seconds=_VIDEO_SECONDS_IN_TURNS,
    )
    for name, shape in {
        "wan-480p": _480P,
        "wan-720p": replace(_720P, heads=40, canvas=(21, 45, 80)),
        "hunyuan-720p": replace(_720P, heads=24, canvas=(33, 45, 80), text=256),
        "cogvideox": _COGVIDEOX,
        "wan-480p-full": replace(_480P, windows=((6, 4, 7),)),
    }.items()
)


def _in_8_bits(base: Workload, *peers: str) -> Workload:
    allowed = base.variant("8bit", (SIXTEEN_BITS, *peers), allow_8bit=True)
    return replace(allowed, modes=(FORWARD,), turns=True, seconds=_VIDEO_SECONDS_IN_TURNS)


# cuDNN's FP8 kernel takes only whole blocks and rows of one length.
_BLOCKS_720P = _BLOCK_SPARSE[2]
_EIGHT_BITS = (
    _in_8_bits(_BLOCKS_720P, CUDNN_FP8),
    _in_8_bits(_BLOCKS_720P.variant("b128", blocks=600, top_k=60, block_size=128), CUDNN_FP8),
    _in_8_bits(_BLOCK_SPARSE[3]),
    _in_8_bits(_TILE_ORDER[0], CUDNN_FP8),
    *map(_in_8_bits, _REAL_VIDEO[:4]),
)

_VIL = Workload(
    "vil",
    SlidingChunk(batch=64, heads=3, head_size=32, grid=(56, 56), window=7),
    (*FLEX_ORDERS, NO_OP),
)
_VIL_NEIGHBOR = _VIL.variant("neighbor", _VIL.peers, shifted=True)
_SMALL_WINDOW = Workload(
    "small-window",
    SlidingChunk(batch=64, heads=4, head_size=32, grid=(56, 56), window=3, mode="exact"),
    ("flex", NO_OP),
)
_SLIDING_CHUNK = (
    Workload(
        "fp32",
        SlidingChunk(batch=2, heads=12, grid=(40, 40), window=8, dtype="fp32"),
        (*FLEX_ORDERS, NO_OP),
    ),
    _VIL,
    Workload(
        "large",
        SlidingChunk(batch=8, heads=12, grid=(128, 128), window=8),
        (*FLEX_ORDERS, *BLOCK_LISTS),
    ),
    _VIL.variant("biased", dtype="fp16", num_global=1, biases=True),
    _VIL_NEIGHBOR,
    _VIL_NEIGHBOR.variant("biased", dtype="fp16", num_global=1, biases=True),
    # A slow host takes longer over a training step with `neighbor` than the GPU does.
    *(
        Workload(f"{workload.name}-replayed", workload.shape, modes=(TRAIN_REPLAY,))
        for workload in (_VIL, _VIL_NEIGHBOR)
    ),
    _SMALL_WINDOW,
    _SMALL_WINDOW.variant("chunk", FLEX_ORDERS, window=4, mode="chunk"),
)

_BATCH = SplitK(batch=64, heads=32, kv_heads=8, keys=8192, head_size=128)
_PADDED_CACHE = (
    Workload("mqa", SplitK(heads=16, keys=4096, head_size=256), DECODERS, (REPLAY,)),
    Workload("long", replace(_BATCH, batch=1, keys=131072), DECODERS, (REPLAY,)),
    Workload("batch", _BATCH, (*DECODERS, "fa4"), (REPLAY,)),
    Workload("ragged", replace(_BATCH, ragged=True), ("xformers", "fa4"), (REPLAY,)),
)
_CACHES = (
    *_PADDED_CACHE,
    *(
        w.variant("paged", ("fa4",) if "fa4" in w.peers else (), page_size=16)
        for w in _PADDED_CACHE
    ),
)
_LONG, _BATCHED = _PADDED_CACHE[1:3]
_DECODING_OPTIONS = (
    *(w.variant("fp8", fp8=True) for w in _CACHES if not w.name.startswith("mqa")),
    _BATCHED.variant("softcap", softcap=50.0),
    _BATCHED.variant("sinks", sinks=True),
    _BATCHED.variant("bias", bias=True),
    _BATCHED.variant("d192", head_size=192, value_size=128),
    _BATCHED.variant("window", window=1024),
    _BATCHED.variant("short", keys=1024),
    _LONG.variant("window", window=4096),
    _LONG.variant("short", keys=4096),
)

# So small that the device never holds the host back.
_HOST_BOUND = tuple(
    Workload("tiny", shape, modes=(HOST, HOST_GRAD))
    for shape in (
        Floyd(heads=2, n=20),
        BlockSparse(heads=2, head_size=128, blocks=4, top_k=2),
        SlidingTile(heads=2, head_size=128, canvas=(6, 8, 16), windows=((1, 1, 1),)),
        SlidingChunk(heads=3, head_size=32, grid=(14, 14), window=7),
        SplitK(heads=32, kv_heads=8, keys=256, head_size=128),
    )
)

# 16,384 tokens at a density of 10%, then ten times the tokens at the same window.
_CPU_BLOCKS = Workload("16k", BlockSparse(dtype="fp32", blocks=256, top_k=26), MASKED_SDPA)
_CPU_TILES = Workload(
    "16k", SlidingTile(dtype="fp32", canvas=(16, 32, 32), tile=(4, 4, 4)), MASKED_SDPA
)
_CPU_CHUNKS = Workload("16k", SlidingChunk(dtype="fp32", grid=(128, 128), window=15), MASKED_SDPA)

WORKLOADS: dict[str, tuple[Workload, ...]] = {
    "cuda": (
        *_FLOYD,
        *_FLOYD_REPLAYED,
        *_BLOCK_SPARSE,
        *_TILE_ORDER,
        *(workload.variant("raster", order="raster") for workload in _TILE_ORDER),
        *_REAL_VIDEO,
        *_EIGHT_BITS,
        *_SLIDING_CHUNK,
        *_CACHES,
        *_DECODING_OPTIONS,
        *_HOST_BOUND,
    ),
    "cpu": (
        Workload("tsp100", Floyd(heads=6, n=100, dtype="fp32"), ("floydnet",)),
        _CPU_BLOCKS,
        _CPU_BLOCKS.variant("x10", blocks=2560),
        _CPU_TILES,
        _CPU_TILES.variant("x10", canvas=(160, 32, 32)),
        Workload(
            "video",
            replace(_COGVIDEOX, heads=2, dtype="fp32", canvas=(9, 15, 23), tile=(2, 4, 4)),
            (DENSE_CPU,),
        ),
        _CPU_CHUNKS,
        _CPU_CHUNKS.variant("x10", grid=(1280, 128)),
        Workload(
            "ragged", replace(_BATCH, batch=4, dtype="fp32", ragged=True), MASKED_SDPA, (FORWARD,)
        ),
    ),
}
"""The standard workloads of each device type."""
