"""Hugging Face Transformers: decoding on the `split_k` op, and all else on SDPA.

    attn_dispatch.compat.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attn_dispatch")

Transformers builds one mask for each step and hands it to every layer. Ours is SDPA's mask, with a
note on it when each of its rows is a range of keys. A mask from elsewhere has no note, so it goes
to SDPA. A model that compares the attention's name with "sdpa" takes us for eager attention, so it
gets eager's mask instead: additive, and never left out.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

import attn_dispatch as ad
from attn_dispatch.compat import _transformers_models as models

__all__ = ["register"]

_NAME = "attn_dispatch"
_MOST_QUERIES = 16
_LARGEST_HEAD = 256
# Some models hand these to any attention that is not built in. SDPA would drop them silently.
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "indices", "block_indices")
# In some releases of Transformers, these see later tokens under SDPA when the mask is None.
_NEED_A_MASK = ("doge", "umt5")
_log = logging.getLogger("attn_dispatch")
_unchecked_choice = PreTrainedModel.get_correct_attn_implementation


def register() -> None:
    """Make `attn_implementation="attn_dispatch"` available to every model that supports SDPA."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    # Transformers has no hook for an attention to refuse a model, so this method becomes one.
    PreTrainedModel.get_correct_attn_implementation = _checked_choice


def _refuse(objection: str | None) -> None:
    if objection is not None:
        raise ad.InvalidInputError(
            f'{objection}, which "{_NAME}" needs. Use attn_implementation="eager".'
        )


def _name_for(model: type, config: type) -> str:
    """Ours, or "eager" for an encoder that cannot take it, which has no decoding to speed up."""
    objection = models.objection_to_model(model, config)
    if objection is None:
        return _NAME
    if models.generates(config):
        _refuse(objection)
    _log.warning('%s, so %s gets "eager" instead of "%s".', objection, config.__name__, _NAME)
    return "eager"


@functools.wraps(_unchecked_choice)
def _checked_choice(model: Any, *args: Any, **kwargs: Any) -> str:
    """Runs when a model or a part of one is built, and in `set_attn_implementation`."""
    name: str = _unchecked_choice(model, *args, **kwargs)
    if name == _NAME:
        name = _name_for(type(model), type(model.config))
    for key in model.config.sub_configs:
        part: Any = getattr(model.config, key, None)
        ours = getattr(part, "_attn_implementation", None) == _NAME
        unasked = ours and models.is_built_by_its_holder(type(part), type(model))
        if unasked and (chosen := _name_for(type(model), type(part))) != _NAME:
            part._attn_implementation = chosen
    return name


def _mask(*, config: Any = None, **request: Any) -> Tensor | None:
    # The name can also be written straight into a configuration, past `_checked_choice`.
    _refuse(models.objection_to_config(type(config)))
    like_eager = models.takes_us_for_eager(type(config))
    if like_eager or _layers_may_look_ahead(config, request):
        request["allow_is_causal_skip"] = False
    mask: Tensor | None = sdpa_mask(config=config, **request)
    if mask is None:
        return None
    ranges = _ranges_of(mask, request)
    if like_eager:
        dtype = request.get("dtype", torch.float32)
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
    if ranges is None:
        return mask
    if torch.compiler.is_compiling():
        version = None
    else:
        # `generate` keeps a contiguous mask as it is, and inference tensors count no edits.
        with torch.inference_mode(False):
            mask = mask.clone(memory_format=torch.contiguous_format)
        version = mask._version
    mask.attn_dispatch_keys = *ranges, version  # type: ignore[attr-defined]
    return mask


def _layers_may_look_ahead(config: Any, request: dict[str, Any]) -> bool:
    """Whether the layers would not take None for a causal mask, as SDPA's masks assume."""
    if getattr(config, "model_type", None) in _NEED_A_MASK:
        return True
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or models.has_no_causal_layer(type(config)):
        return True
    # `generate` asks for a causal mask over a static cache, even for an encoder.
    encoder = getattr(config, "is_decoder", None) is False and not config.is_encoder_decoder
    return bool(encoder and 1 < request.get("q_length", 1) < request["kv_length"])


def _ranges_of(mask: Tensor, request: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Each row's first key and the end of its keys, if `split_k` can apply this boolean mask."""
    if mask.shape[2] > _MOST_QUERIES or mask.shape[2] >= mask.shape[3]:
        return None
    last_row = mask[:, 0, -1].int()
    starts = last_row.argmax(-1)
    ends = starts + last_row.sum(-1)
    plain = request.get("mask_function", causal_mask_function) is causal_mask_function
    if plain and request.get("attention_mask") is None:
        return starts, ends
    # Looking at the mask waits for the device, which traced or captured code cannot do.
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return (starts, ends) if torch.equal(mask, _causal_ranges(starts, ends, mask)) else None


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
    _refuse(models.objection_to_config(type(getattr(module, "config", None))))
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
