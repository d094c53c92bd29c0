"""Hugging Face Transformers: decoding, soft caps and sinks on the `split_k` op, the rest on SDPA.

attn_dispatch.compat.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attn_dispatch")
"""

# Transformers builds one mask for each step and hands it to every layer. Ours depends on the model:
# - Most get SDPA's mask. When they decode, it has a note of how `split_k` applies it.
# - One that compares the attention's name with "sdpa" takes us for eager attention, so it gets
#   eager's mask instead, with that note: additive, and never left out.
# - One with a soft cap or sinks, which never reads its mask, gets a description and no matrix.

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from attn_dispatch.compat import _transformers_choice as choice
from attn_dispatch.compat import _transformers_masks as masks
from attn_dispatch.compat import _transformers_models as models
from attn_dispatch.compat._transformers_layer import attention

__all__ = ["register"]

# In some releases of Transformers, these see later tokens under SDPA when the mask is None.
_NEED_A_MASK = ("doge", "umt5")


def register() -> None:
    """Make `attn_implementation="attn_dispatch"` available to every model that can take it."""
    AttentionInterface.register(choice.NAME, attention)
    AttentionMaskInterface.register(choice.NAME, _mask)
    choice.install()


def _mask(*, config: Any = None, **asked: Any) -> Tensor | masks.LazyMask | None:
    # The name can also be written straight into a configuration, past the check of the choice.
    choice.refuse(models.objection_to_config(type(config)))
    if isinstance(given := asked.get("attention_mask"), masks.LazyMask):
        return given
    request = masks.request_of(config, asked)
    like_eager = models.takes_us_for_eager(type(config))
    explicit = like_eager or _layers_may_look_ahead(config, request)
    for_sdpa = {**request, "allow_is_causal_skip": False} if explicit else request
    if models.takes_a_lazy_mask(type(config)):
        return masks.lazy_mask(for_sdpa)
    mask: Tensor | None = sdpa_mask(**for_sdpa)
    if mask is None:
        return None
    decodes = masks.is_decoding(mask.shape[2], mask.shape[3])
    pattern = masks.pattern_of(request, mask) if decodes else None
    if like_eager:
        dtype = request.get("dtype", torch.float32)
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
    return mask if pattern is None else masks.leave_note(mask, pattern)


def _layers_may_look_ahead(config: Any, request: masks.Request) -> bool:
    """Whether the layers would not take None for a causal mask, as SDPA's masks assume."""
    if getattr(config, "model_type", None) in _NEED_A_MASK:
        return True
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or models.has_no_causal_layer(type(config)):
        return True
    # `generate` asks for a causal mask over a static cache, even for an encoder.
    encoder = getattr(config, "is_decoder", None) is False and not config.is_encoder_decoder
    return bool(encoder and 1 < request["q_length"] < request["kv_length"])
