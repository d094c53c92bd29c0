"""The private names of diffusers. Where one goes missing, a call fails; none stays dense."""

from typing import Any, NamedTuple

from attn_dispatch import InvalidInputError

# Diffusers stores members of its enum and also accepts their values, so a plain string is ours.
_NATIVE = "native"


def _is_ours(backend: Any) -> bool:
    return type(backend) is str and backend == _NATIVE


def use_sdpa(processor: Any) -> None:
    """Make a processor call `scaled_dot_product_attention`, and remember what it called."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    backend = getattr(processor, "_attention_backend", _NATIVE)
    if (backend or _AttentionBackendRegistry._active_backend) != _NATIVE:
        processor.attn_dispatch_dense_backend = backend
        processor._attention_backend = _NATIVE


def dense_backend(processor: Any) -> Any:
    """The diffusers backend that the user chose for a processor."""
    backend = getattr(processor, "_attention_backend", _NATIVE)
    return (
        getattr(processor, "attn_dispatch_dense_backend", backend) if _is_ours(backend) else backend
    )


def restore_backend(processor: Any) -> None:
    if hasattr(processor, "attn_dispatch_dense_backend"):
        processor._attention_backend = dense_backend(processor)
        del processor.attn_dispatch_dense_backend
        if processor._attention_backend is None and hasattr(type(processor), "_attention_backend"):
            del processor._attention_backend


def may_be_skipped(module: Any) -> bool:
    """Whether a hook, such as a cache's, may answer in the module's place."""
    hooks = module._diffusers_hook.hooks.values() if hasattr(module, "_diffusers_hook") else ()
    return any(hasattr(hook, "new_forward") for hook in hooks)


class Ulysses(NamedTuple):
    rank: int = 0
    ranks: int = 1
    mesh: Any = None


def _context_parallel(model: Any) -> Any:
    return getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None)


def ulysses_degree(model: Any) -> int:
    config = _context_parallel(model)
    return 1 if config is None else config.ulysses_degree


def ulysses(model: Any) -> Ulysses:
    config = _context_parallel(model)
    if config is None:
        return Ulysses()
    if config.ring_degree > 1:
        raise InvalidInputError(
            f"the model uses ring attention (ring_degree={config.ring_degree}), under which no "
            "rank holds a whole window. Use `ulysses_degree` alone."
        )
    if model._cp_plan is None:
        raise InvalidInputError(
            f"diffusers has no context-parallel plan for {type(model).__name__}, so the order of "
            "its tokens under Ulysses is unknown."
        )
    return Ulysses(config._ulysses_local_rank, config.ulysses_degree, config._ulysses_mesh)
