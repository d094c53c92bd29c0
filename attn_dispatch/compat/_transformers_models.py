"""What a Transformers model does with the name of its attention, read from its code.

Transformers checks that a model suits SDPA only for names that contain "sdpa", and some models
compare the name with "sdpa" themselves. Neither happens for ours, so we have to know the model.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

_NAME_ATTRIBUTE = "_attn_implementation"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


class _Habits(NamedTuple):
    """Of the code in one Python module."""

    calls_interface: bool
    """It looks its attention function up by name."""
    builds_masks: bool
    has_class_table: bool
    """It picks a layer's class from a table that has only the built-in names."""
    tests_for_sdpa: bool
    never_causal: bool
    """Its layers all have `is_causal = False`."""
    passes_softcap: bool
    passes_sinks: bool


def _words(constant: object) -> Iterator[str]:
    """The names and strings in a piece of code."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _words(constant.co_names + constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _words(part)


def _functions(members: list[Any], module: str) -> Iterator[CodeType]:
    for member in members:
        if isinstance(member, type) and member.__module__ == module:
            methods = [value for value in vars(member).values() if not isinstance(value, type)]
            yield from _functions(methods, module)
        elif isinstance(member, property):
            yield from _functions([member.fget], module)
        elif inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            function = inspect.unwrap(member)  # type: ignore[arg-type]
            if inspect.isfunction(function) and function.__module__ == module:
                yield function.__code__


def _stored_causality(code: CodeType) -> Iterator[bool]:
    """For each `self.is_causal = ...`, False if that is what it says."""
    steps = list(dis.get_instructions(code)) if "is_causal" in code.co_names else []
    for value, store in zip(steps, steps[2:], strict=False):
        if (store.opname, store.argval) == ("STORE_ATTR", "is_causal"):
            yield value.argval is not False


def _habits(module: str) -> _Habits:
    members = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    codes = list(_functions(members, module))
    functions = [set(_words(code)) for code in codes]
    words = set().union(*functions)
    return _Habits(
        calls_interface=_INTERFACE in words,
        builds_masks=any(w.startswith("create_") and w in vars(masking_utils) for w in words),
        has_class_table=any(type(m) is dict and isinstance(m.get("eager"), type) for m in members),
        tests_for_sdpa=any({_NAME_ATTRIBUTE, "sdpa"} <= function for function in functions),
        never_causal={flag for code in codes for flag in _stored_causality(code)} == {False},
        passes_softcap=any({_INTERFACE, "softcap"} <= function for function in functions),
        passes_sinks=any({_INTERFACE, "s_aux"} <= function for function in functions),
    )


@functools.cache
def _habits_of(model: type) -> _Habits:
    modules = {base.__module__ for base in model.__mro__ if base not in PreTrainedModel.__mro__}
    shared = {m for m in modules if m.startswith("transformers.") and ".models." not in m}
    found = [_habits(module) for module in modules - shared]
    return _Habits(*(any(habits[n] for habits in found) for n in range(len(_Habits._fields))))


def _subclasses(model: Any) -> Iterator[Any]:
    for subclass in model.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _parts(config: object) -> list[type]:
    parts = getattr(config, "sub_configs", None)
    return list(parts.values()) if isinstance(parts, dict) else []


def _models_of(config: type) -> list[Any]:
    """The imported models that are built from this configuration, or else hold it as a part."""
    models = [m for m in _subclasses(PreTrainedModel) if "pretrained" not in m.__name__.lower()]
    for kind in config.__mro__:
        if kind is PreTrainedConfig:
            break
        own = [model for model in models if model.config_class is kind]
        holders = (m for m in models if kind in _parts(m.config_class))
        if found := own or list(holders):
            return found
    return []


def _is_built_in(model: type) -> bool:
    return any(base.__module__.startswith("transformers.models.") for base in model.__mro__)


def _needs_more_than_sdpa(model: Any) -> bool:
    """Whether it passes a cap or sinks, and runs on an attention whose mask is no matrix."""
    habits = _habits_of(model)
    any_mask = model._supports_flash_attn or model._supports_flex_attn
    changes_scores = habits.passes_softcap or habits.passes_sinks
    return bool(changes_scores and any_mask and not habits.tests_for_sdpa)


def _objection(model: Any) -> str | None:
    habits = _habits_of(model)
    # Models from elsewhere often declare only this. Built-in ones have a reason to leave SDPA out.
    takes_any = model._supports_attention_backend and not _is_built_in(model)
    if not (model._supports_sdpa or takes_any or _needs_more_than_sdpa(model)):
        return f"{model.__name__} does not support SDPA"
    if habits.has_class_table or (habits.tests_for_sdpa and not habits.calls_interface):
        return f"{model.__name__} does not choose its attention through `AttentionInterface`"
    return None


class _Verdict(NamedTuple):
    objection: str | None
    tests_for_sdpa: bool
    never_causal: bool
    needs_more_than_sdpa: bool


@functools.cache
def _verdict(config: type) -> _Verdict:
    models = _models_of(config)
    objections, habits = list(map(_objection, models)), list(map(_habits_of, models))
    return _Verdict(
        objection=objections[0] if objections and all(objections) else None,
        tests_for_sdpa=any(habit.tests_for_sdpa for habit in habits),
        never_causal=any(habit.never_causal for habit in habits),
        needs_more_than_sdpa=bool(models) and all(map(_needs_more_than_sdpa, models)),
    )


@torch.compiler.assume_constant_result
def objection_to_config(config: type) -> str | None:
    """Why no model with this class of configuration can run on our attention, if none can."""
    return _verdict(config).objection


@torch.compiler.assume_constant_result
def takes_us_for_eager(config: type) -> bool:
    """Whether the model makes allowance for SDPA's masks only under the name "sdpa"."""
    return _verdict(config).tests_for_sdpa


@torch.compiler.assume_constant_result
def has_no_causal_layer(config: type) -> bool:
    return _verdict(config).never_causal


@torch.compiler.assume_constant_result
def takes_a_lazy_mask(config: type) -> bool:
    return _verdict(config).needs_more_than_sdpa


def changes_to_scores(config: type) -> set[str]:
    """Which of "softcap" and "sinks" the model's code can pass to its attention."""
    habits = list(map(_habits_of, _models_of(config)))
    return {name for name in ("softcap", "sinks") for h in habits if getattr(h, f"passes_{name}")}


def objection_to_model(model: Any, config: type) -> str | None:
    """Why this model class cannot be given our name for `config`, its own or that of a part.

    A model that never looks at the name, such as a convolutional encoder, may have any.
    """
    habits = _habits_of(model)
    if not (habits.calls_interface or habits.builds_masks or habits.has_class_table):
        return None
    objection = _objection(model)
    return objection and (objection_to_config(config) or objection)


def generates(config: type) -> bool:
    return any(model.can_generate() for model in _models_of(config))


def is_built_by_its_holder(config: type, holder: type) -> bool:
    """Whether the part has no model class of its own, which Transformers would ask."""
    return any(issubclass(holder, m) and m.config_class is not config for m in _models_of(config))
