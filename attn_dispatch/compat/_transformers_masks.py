"""Transformers' request for a mask, as options of `split_k` and in memory linear in the length.

A request is the keywords of `sdpa_mask`.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

# Assisted generation drafts 20 tokens unless it is told otherwise.
MOST_NEW_TOKENS = 32
_QUERIES_PER_BLOCK = 512

Request = dict[str, Any]


class Pattern(NamedTuple):
    """The options with which one call of `split_k` applies a mask."""

    causal: bool
    window: int | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    bias: Tensor | None = None


class Block(NamedTuple):
    """Some queries, and a range that holds all the keys that they see."""

    queries: slice
    keys: slice


@dataclasses.dataclass
class LazyMask:
    """Stands in for the mask of a model that hands it to its attention unread."""

    request: Request
    pattern: Pattern | None
    blocks: list[Block]
    """Only if there is no pattern."""

    # Transformers asks, when `generate` has built a mask and the model gets it as padding.
    ndim: ClassVar[int] = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]


def request_of(config: Any, asked: dict[str, Any]) -> Request:
    request = {**asked, "config": config}
    # The first releases of Transformers 5 give the place of each query instead.
    if "q_length" not in asked:
        places = asked["cache_position"]
        request = {**request, "q_length": places.shape[0], "q_offset": places[0]}
    return request


def lazy_mask(request: Request) -> LazyMask:
    if isinstance(offset := request.get("q_offset"), Tensor):
        # It is a static cache's own counter, which the first layer advances.
        request = {**request, "q_offset": offset.clone()}
    pattern = pattern_of(request)
    # FSDP rebuilds each dataclass among a layer's inputs, which for a configuration takes 2 ms.
    request = {**request, "config": None}
    return LazyMask(request, pattern, _blocks_of(request) if pattern is None else [])


def is_decoding(queries: int, keys: int) -> bool:
    return queries <= MOST_NEW_TOKENS and queries < keys


def materialize(request: Request, block: Block | None = None) -> Tensor:
    """The boolean mask, or one block of it."""
    request = {**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if block is not None:
        for axis, part in (("q", block.queries), ("kv", block.keys)):
            request[f"{axis}_offset"] = request.get(f"{axis}_offset", 0) + part.start
            request[f"{axis}_length"] = part.stop - part.start
        if request.get("cache_position") is not None:
            request["cache_position"] = request["cache_position"][block.queries]
    mask: Tensor = masking_utils.sdpa_mask(**request)
    return mask


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)


def pattern_of(request: Request, mask: Tensor | None = None) -> Pattern | None:
    """None for many queries under an overlay. `mask` is the boolean mask, if it is at hand."""
    function = request.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.bidirectional_mask_function:
        padding = _padding(request)
        return Pattern(False) if padding is None else _same_keys_for_all(padding, request)
    if function is masking_utils.causal_mask_function:
        pattern = _causal(request, None)
    else:
        pattern = _causal(request, request["local_size"]) if _only_slides(request) else None
    if pattern is not None or request["q_length"] > MOST_NEW_TOKENS:
        return pattern
    mask = materialize(request) if mask is None else mask
    if request["q_length"] == 1:
        return _same_keys_for_all(mask[:, 0, 0], request)
    return Pattern(False, None, *_span(mask[:, 0].any(1)), _bias(mask, request))


def _only_slides(request: Request) -> bool:
    # Transformers allows the skip only if no overlay or packing has joined the local pattern.
    size, config = request.get("local_size"), request["config"]
    if size is None or not request.get("allow_is_causal_skip", False):
        return False
    window, chunk = (getattr(config, n, None) for n in ("sliding_window", "attention_chunk_size"))
    return bool(size == window and size != chunk)


def _causal(request: Request, window: int | None) -> Pattern | None:
    keys, device = request["kv_length"], request.get("device", "cpu")
    end = request.get("q_offset", 0) + (request["q_length"] - request.get("kv_offset", 0))
    ends: Tensor | None
    if isinstance(end, Tensor):
        ends = end.repeat(request["batch_size"])
    elif not 0 <= end <= keys:
        return None
    else:
        ends = None if end == keys else torch.full((request["batch_size"],), end, device=device)
    if window is not None and window >= keys:
        window = None
    if (padding := _padding(request)) is None:
        return Pattern(True, window, None, ends)
    if ends is not None:
        padding = padding & (torch.arange(keys, device=device) < end)
    starts = _first(padding)
    bias = _bias_for_gaps(padding, end - starts, request)
    return Pattern(True, window, starts, ends, bias)


def _padding(request: Request) -> Tensor | None:
    """`[B,keys]`, True at real tokens."""
    offset, keys = request.get("kv_offset", 0), request["kv_length"]
    real = masking_utils.prepare_padding_mask(request.get("attention_mask"), keys, offset)
    return None if real is None else real[: request["batch_size"], offset : offset + keys].bool()


def _first(seen: Tensor) -> Tensor:
    # On a GPU, some releases of Inductor get the place of a boolean maximum wrong.
    return seen.int().argmax(-1)


def _span(seen: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first True, and the place after its last."""
    return _first(seen), seen.shape[-1] - _first(seen.flip(-1))


def _same_keys_for_all(seen: Tensor, request: Request) -> Pattern:
    starts, ends = _span(seen)
    bias = _bias_for_gaps(seen, ends - starts, request)
    # One query sees the same either way, and a backend need not support other than the default.
    return Pattern(bool(request["q_length"] == 1), None, starts, ends, bias)


def _bias(mask: Tensor, request: Request) -> Tensor:
    return additive(mask, request.get("dtype", torch.float32))


def _can_read(tensor: Tensor) -> bool:
    """Reading waits for the device, which traced or captured code cannot do."""
    return not (is_tracing(tensor) or tensor.is_meta)


def _bias_for_gaps(seen: Tensor, lengths: Tensor, request: Request) -> Tensor | None:
    if _can_read(seen) and torch.equal(seen.sum(-1), lengths):
        return None
    return _bias(seen[:, None, None], request)


def whole_rows(queries: int, keys: int) -> list[Block]:
    """Blocks of queries that may see any key."""
    step = _QUERIES_PER_BLOCK
    # Counted so that traced code depends on the number of blocks, and not on the length.
    firsts = [n * step for n in range((queries + step - 1) // step)]
    lasts = [*firsts[1:], queries]
    return [Block(slice(a, b), slice(0, keys)) for a, b in zip(firsts, lasts, strict=True)]


def _blocks_of(request: Request) -> list[Block]:
    blocks = whole_rows(request["q_length"], request["kv_length"])
    if len(blocks) == 1 or is_tracing():
        return blocks
    seen = (materialize(request, block).flatten(0, 2).any(0) for block in blocks)
    spans = torch.stack([torch.stack(_span(keys)) for keys in seen])
    if not _can_read(spans):
        return blocks
    return [Block(b.queries, slice(*s)) for b, s in zip(blocks, spans.tolist(), strict=True)]


def leave_note(mask: Tensor, pattern: Pattern) -> Tensor:
    """The mask with its pattern attached, which holds until the mask is edited."""
    if torch.compiler.is_compiling():
        version = None
    else:
        # `generate` keeps a contiguous mask as it is, and inference tensors count no edits.
        with torch.inference_mode(False):
            mask = mask.clone(memory_format=torch.contiguous_format)
        version = mask._version
    mask.attn_dispatch_keys = pattern, version  # type: ignore[attr-defined]
    return mask


def pattern_in(mask: Tensor | LazyMask, query: Tensor, key: Tensor) -> Pattern | None:
    """The pattern that `lazy_mask` or `leave_note` gave the mask, if it fits these tensors."""
    batch, _, queries, _ = query.shape
    if mask.shape != (batch, 1, queries, key.shape[2]):
        return None
    if isinstance(mask, LazyMask):
        return mask.pattern
    pattern, version = getattr(mask, "attn_dispatch_keys", (None, None))
    if pattern is None or torch.compiler.is_compiling():
        return pattern
    return pattern if mask._version == version else None
