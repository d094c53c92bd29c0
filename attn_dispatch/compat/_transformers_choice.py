"""Where Transformers settles on a model's attention: ours, another with a notice, or a refusal.

It has no hook for this, so `install` wraps two of its methods.
"""

import functools
import logging
from typing import Any

from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

import attn_dispatch as ad
from attn_dispatch.compat import _transformers_models as models

NAME = "attn_dispatch"
_log = logging.getLogger("attn_dispatch")
_unchecked_choice = PreTrainedModel.get_correct_attn_implementation
_switch_for_batching: Any = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)


def install() -> None:
    PreTrainedModel.get_correct_attn_implementation = _checked_choice
    if _switch_for_batching is not None:
        ContinuousBatchingManager.switch_to_cb_friendly_attn = _step_aside_for_batching


def refusal(fact: str, relation: str) -> ad.InvalidInputError:
    return ad.InvalidInputError(
        f'{fact}, which "{NAME}" {relation}. Use attn_implementation="eager".'
    )


def refuse(objection: str | None) -> None:
    if objection is not None:
        raise refusal(objection, "needs")


def _name_for(model: type, config: type) -> str:
    """Ours, or "eager" for an encoder that cannot take it, which has no decoding to speed up."""
    objection = models.objection_to_model(model, config)
    if objection is None:
        return NAME
    if models.generates(config):
        refuse(objection)
    _log.warning('%s, so %s gets "eager" instead of "%s".', objection, config.__name__, NAME)
    return "eager"


@functools.wraps(_unchecked_choice)
def _checked_choice(model: Any, *args: Any, **kwargs: Any) -> str:
    """Runs when a model or a part of one is built, and in `set_attn_implementation`."""
    name: str = _unchecked_choice(model, *args, **kwargs)
    if name == NAME:
        name = _name_for(type(model), type(model.config))
    for key in model.config.sub_configs:
        part: Any = getattr(model.config, key, None)
        ours = getattr(part, "_attn_implementation", None) == NAME
        unasked = ours and models.is_built_by_its_holder(type(part), type(model))
        if unasked and (chosen := _name_for(type(model), type(part))) != NAME:
            part._attn_implementation = chosen
    return name


def _step_aside_for_batching(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """`generate_batch` takes only built-in attentions. The manager restores ours when it stops."""
    if model.config._attn_implementation != NAME:
        _switch_for_batching(manager, model, *args, **kwargs)
        return
    config = model.config.get_text_config()
    changes = models.changes_to_scores(type(config))
    model.set_attn_implementation("eager" if changes else "sdpa")
    try:
        _switch_for_batching(manager, model, *args, **kwargs)
        chosen = model.config._attn_implementation
        capped = "softcap" in changes and getattr(config, "attn_logit_softcapping", 1) is not None
        if capped and "flash" not in chosen:
            raise ad.InvalidInputError(
                f'`generate_batch` cannot run on "{NAME}", and "{chosen}" would drop the soft cap '
                f"of {type(model).__name__}. Use `generate`, or install FlashAttention."
            )
    except Exception:
        model.set_attn_implementation(NAME)
        raise
    manager._original_attn_impl = NAME
    _log.debug('generate_batch runs on "%s" and not on split_k: it takes no other', chosen)
