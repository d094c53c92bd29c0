"""The attention of one Transformers layer: on `split_k`, or on SDPA with the reason logged."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import attn_dispatch as ad
from attn_dispatch.compat import _transformers_masks as masks
from attn_dispatch.compat import _transformers_models as models
from attn_dispatch.compat._transformers_choice import refusal, refuse
from attn_dispatch.compat._transformers_masks import Block, LazyMask, Pattern

_LARGEST_HEAD = 256
_CAUSAL, _WHOLE = Pattern(causal=True), Pattern(causal=False)
# Some models hand these to any attention that is not built in. SDPA would drop them silently.
_SPARSE = ("indices", "block_indices")
_log = logging.getLogger("attn_dispatch")
_logged: set[tuple[str, str]] = set()


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse(models.objection_to_config(type(getattr(module, "config", None))))
    for name in _SPARSE:
        if options.get(name) is not None:
            raise refusal(f"{type(module).__name__} uses `{name}`", "cannot apply")
    sinks = options.get("s_aux")
    sinks = options.get("sinks") if sinks is None else sinks
    scores = {"scale": scaling, "softcap": options.get("softcap"), "sinks": sinks}
    extra = _beyond_split_k(dropout, options)
    mask, tensors = attention_mask, (query, key, value)
    if mask is None:
        pattern = _CAUSAL if query.shape[2] == 1 else None
    else:
        pattern = masks.pattern_in(mask, query, key)

    if sinks is None and scores["softcap"] is None:
        if reason := extra or _reason_for_sdpa(*tensors, pattern):
            _log_sdpa(type(module).__name__, reason)
            if isinstance(mask, LazyMask):
                mask = _beside(sdpa_mask(**mask.request), query)
            out, _ = sdpa_attention_forward(
                module, *tensors, mask, dropout=dropout, scaling=scaling, **options
            )
            return out, None
    elif extra:
        change = "a soft cap" if sinks is None else "sinks"
        raise refusal(f"{type(module).__name__} has {extra} beside {change}", "cannot apply")

    if pattern is not None:
        out = _attend(*tensors, pattern, scores)
    elif mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        out = _attend_unmasked(*tensors, bool(causal), scores)
    else:
        out = _attend_in_blocks(*tensors, mask, scores)
    return out.contiguous(), None


def _beyond_split_k(dropout: float, options: dict[str, Any]) -> str | None:
    if dropout:
        return "dropout"
    if options.get("position_bias") is not None:
        return "a position bias"
    return "`output_attentions`" if options.get("output_attentions") else None


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _reason_for_sdpa(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern | None) -> str | None:
    if _trains(q, k, v):
        return "gradients"
    (batch, _, queries, size), (rows, heads, keys, _), values = q.shape, k.shape, v.shape
    if queries > 1 and not masks.is_decoding(queries, keys):
        return f"no cache, or over {masks.MOST_NEW_TOKENS} new tokens"
    if pattern is None:
        return "a mask that was built elsewhere, moved, edited or left out"
    if size > _LARGEST_HEAD or values[3] > _LARGEST_HEAD:
        return f"a head size over {_LARGEST_HEAD}"
    if not batch == rows == values[0] or heads != values[1]:
        return "tensors that broadcast"
    return None


@torch.compiler.assume_constant_result
def _log_sdpa(layer: str, reason: str) -> bool:
    """Says each thing once. Compiled code says it while it is traced."""
    if _log.isEnabledFor(logging.DEBUG) and (layer, reason) not in _logged:
        _logged.add((layer, reason))
        _log.debug("%s runs on SDPA and not on split_k: it has %s", layer, reason)
    return True


def _beside(tensor: Tensor | None, q: Tensor) -> Tensor | None:
    """The layers of a model may be spread over devices."""
    return tensor if tensor is None or tensor.device == q.device else tensor.to(q.device)


def _attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scores: dict[str, Any]) -> Tensor:
    """Returns `[B,S,H,D]`."""
    out: Tensor = ad.split_k(
        q,
        k,
        v,
        kv_starts=_beside(pattern.starts, q),
        kv_lens=_beside(pattern.ends, q),
        causal=pattern.causal,
        window=pattern.window,
        bias=_beside(pattern.bias, q),
        **scores,
    )
    return out.transpose(1, 2)


def _attend_unmasked(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scores: dict[str, Any]
) -> Tensor:
    """No mask means what it does to SDPA, whose causality counts from the first key."""
    if not causal:
        return _attend(q, k, v, _WHOLE, scores)
    shared = min(q.shape[2], k.shape[2])
    out = _attend(q[:, :, :shared], k[:, :, :shared], v[:, :, :shared], _CAUSAL, scores)
    if shared == q.shape[2]:
        return out
    return torch.cat([out, _attend(q[:, :, shared:], k, v, _WHOLE, scores)], 1)


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | LazyMask, scores: dict[str, Any]
) -> Tensor:
    """Under any mask, of which one block of queries at a time becomes a bias."""
    if isinstance(mask, Tensor) and mask.is_floating_point():
        return _attend(q, k, v, Pattern(False, bias=mask), scores)
    full = (*q.shape[:3], k.shape[2])
    if isinstance(mask, Tensor):
        fits = mask.dtype == torch.bool and mask.ndim == 4
        fits = fits and all(m == 1 or m == n for m, n in zip(mask.shape, full, strict=True))
    else:
        fits = mask.shape[2:] == full[2:]
    if not fits:
        raise ad.InvalidInputError(
            f"`attention_mask` has shape {list(mask.shape)}; expected a boolean or float mask of "
            f"four axes that broadcasts to {list(full)}."
        )
    blocks = mask.blocks if isinstance(mask, LazyMask) else []
    blocks = blocks or masks.whole_rows(*full[2:])
    parts = []
    for block in blocks:
        tensors = q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys]
        if len(blocks) > 1 and _trains(q, k, v, scores["sinks"]):
            # Kept for the backward, the biases would add up to a whole mask in every layer.
            part = checkpoint(_attend_block, *tensors, mask, block, scores, use_reentrant=False)
        else:
            part = _attend_block(*tensors, mask, block, scores)
        parts.append(part)
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | LazyMask, block: Block, scores: dict[str, Any]
) -> Tensor:
    if isinstance(mask, LazyMask):
        seen = masks.materialize(mask.request, block)
    else:
        seen = mask if mask.shape[2] == 1 else mask[:, :, block.queries]
    return _attend(q, k, v, Pattern(False, bias=masks.additive(seen, q.dtype)), scores)
