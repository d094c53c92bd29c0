"""Hugging Face Transformers: decoding on the `split_k` op, and all else on SDPA.

    attn_dispatch.compat.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attn_dispatch")

Transformers builds one mask for each step and hands it to every layer. Ours is SDPA's mask, with a
note on it when each of its rows is a range of keys. A mask from elsewhere has no note, so it goes
to SDPA.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

import attn_dispatch as ad

__all__ = ["register"]

_NAME = "attn_dispatch"
_MOST_QUERIES = 16
_LARGEST_HEAD = 256
# Some models hand these to any attention that is not built in. SDPA would drop them silently.
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "indices", "block_indices")


def register() -> None:
    """Make `attn_implementation="attn_dispatch"` available to every model that supports SDPA."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def _require_sdpa(config: object) -> None:
    """A model without SDPA would add our boolean mask to its scores."""
    found = MODEL_MAPPING.get(type(config), ())
    for model in found if isinstance(found, tuple) else (found,):
        if not model._supports_sdpa:
            raise ad.InvalidInputError(
                f'{model.__name__} does not support SDPA, which "{_NAME}" needs. '
                'Use attn_implementation="eager".'
            )


def _mask(*, config: Any = None, **request: Any) -> Tensor | None:
    compiling = torch.compiler.is_compiling()
    if not compiling:
        _require_sdpa(config)
    mask: Tensor | None = sdpa_mask(config=config, **request)
    if mask is None or mask.shape[2] > _MOST_QUERIES or mask.shape[2] >= mask.shape[3]:
        return mask
    last_row = mask[:, 0, -1].int()
    starts = last_row.argmax(-1)
    ends = starts + last_row.sum(-1)
    plain = request.get("mask_function", causal_mask_function) is causal_mask_function
    if not plain or request.get("attention_mask") is not None:
        # Looking at the mask waits for the device, which traced or captured code cannot do.
        if compiling or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            return mask
        if not torch.equal(mask, _causal_ranges(starts, ends, mask)):
            return mask
    if compiling:
        version = None
    else:
        # `generate` keeps a contiguous mask as it is, and inference tensors count no edits.
        with torch.inference_mode(False):
            mask = mask.clone(memory_format=torch.contiguous_format)
        version = mask._version
    mask.attn_dispatch_keys = starts, ends, version  # type: ignore[attr-defined]
    return mask


def _causal_ranges(starts: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """The mask that `split_k` applies."""
    queries, keys = (torch.arange(size, device=like.device) for size in like.shape[2:])
    last = ends.view(-1, 1, 1, 1) - len(queries) + queries[:, None]
    return (starts.view(-1, 1, 1, 1) <= keys) & (keys <= last)


def _key_ranges(query: Tensor, key: Tensor, mask: Tensor | None) -> dict[str, Tensor] | None:
    """The options with which `split_k` does what `mask` asks, if there are any."""
    if mask is None:
        return {} if query.shape[2] == 1 else None
    note = getattr(mask, "attn_dispatch_keys", None)
    if note is None or mask.shape != (query.shape[0], 1, query.shape[2], key.shape[2]):
        return None
    starts, ends, version = note
    if not torch.compiler.is_compiling() and mask._version != version:
        return None
    return {"kv_starts": starts, "kv_lens": ends}


def _suits_split_k(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether its fast kernels, which have no backward, take these tensors."""
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    alike = key.shape == value.shape and query.shape[0] == key.shape[0]
    return alike and query.shape[3] <= _LARGEST_HEAD and not trains


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ad.InvalidInputError(
                f'{type(module).__name__} uses `{name}`, which "{_NAME}" cannot apply. '
                'Use attn_implementation="eager".'
            )
    extras = dropout or options.get("position_bias") is not None or options.get("output_attentions")
    ranges = None if extras else _key_ranges(query, key, attention_mask)
    if ranges is None or not _suits_split_k(query, key, value):
        out, _ = sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
        )
        return out, None
    out = ad.split_k(
        query,
        key,
        value,
        kv_starts=ranges.get("kv_starts"),
        kv_lens=ranges.get("kv_lens"),
        scale=scaling,
    )
    return out.transpose(1, 2).contiguous(), None
