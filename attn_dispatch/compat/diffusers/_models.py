"""The models that `sparsify` serves. Another one needs an entry in `MODELS`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._windows import Triple

Inputs = Mapping[str, Any]
"""The arguments of a model's `forward`, by name."""


class Model(NamedTuple):
    attention: tuple[str, ...]
    """Each list of blocks and its blocks' self-attention, in the order in which they run."""
    text: Literal["apart", "first", "last"]
    """Where the text is among self-attention's tokens. Text that is last may be padded."""
    canvas: Callable[[Any, Inputs], Triple | Tensor]
    """From the config and the inputs: the canvas, or the tokens' positions `[B,S,3]`."""
    rope: str | None
    """The module that makes the rotary embedding; None if that is an input."""
    tile: Triple = (4, 8, 8)
    is_image: bool = False
    timestep_scale: float = 1
    """Brings `timestep` to the range 0 to 1000."""


def _in_patches(sizes: Any, patch: Any) -> Triple:
    return sizes[0] // patch[0], sizes[1] // patch[1], sizes[2] // patch[2]


def _wan(config: Any, inputs: Inputs) -> Triple:
    return _in_patches(inputs["hidden_states"].shape[2:], config.patch_size)


def _hunyuan(config: Any, inputs: Inputs) -> Triple:
    patch = config.patch_size_t, config.patch_size, config.patch_size
    return _in_patches(inputs["hidden_states"].shape[2:], patch)


def _cogvideox(config: Any, inputs: Inputs) -> Triple:
    _, frames, _, height, width = inputs["hidden_states"].shape
    patch = config.patch_size_t or 1, config.patch_size, config.patch_size
    return _in_patches((frames, height, width), patch)


def _ltx(config: Any, inputs: Inputs) -> Triple | Tensor:
    if inputs.get("video_coords") is not None:
        return inputs["video_coords"].mT
    return inputs["num_frames"], inputs["height"], inputs["width"]


def _flux(config: Any, inputs: Inputs) -> Tensor:
    ids = inputs["img_ids"]
    return ids[None] if ids.ndim == 2 else ids[:1]


COMPONENTS = ("transformer", "transformer_2")
"""The names under which a pipeline holds its transformers."""
_TWO_STREAMS = ("transformer_blocks.attn", "single_transformer_blocks.attn")
MODELS = {
    "WanTransformer3DModel": Model(("blocks.attn1",), "apart", _wan, "rope"),
    "HunyuanVideoTransformer3DModel": Model(_TWO_STREAMS, "last", _hunyuan, "rope", (6, 8, 8)),
    "CogVideoXTransformer3DModel": Model(("transformer_blocks.attn1",), "first", _cogvideox, None),
    "LTXVideoTransformer3DModel": Model(
        ("transformer_blocks.attn1",), "apart", _ltx, "rope", (4, 4, 4)
    ),
    "FluxTransformer2DModel": Model(
        _TWO_STREAMS, "first", _flux, "pos_embed", (1, 8, 8), is_image=True, timestep_scale=1000
    ),
}


class Architecture(NamedTuple):
    """What a schedule must agree with."""

    name: str
    layers: int
    heads: int


class Transformer(NamedTuple):
    """A model that was found in the table."""

    module: nn.Module
    component: str
    """Its name in the pipeline, if a pipeline was given."""
    name: str

    @property
    def kind(self) -> Model:
        return MODELS[self.name]

    def layers(self) -> dict[str, Any]:
        """The self-attention modules by name."""
        return {
            f"{blocks}.{index}.{attention}": getattr(block, attention)
            for blocks, attention in (path.split(".") for path in self.kind.attention)
            for index, block in enumerate(getattr(self.module, blocks))
        }

    @property
    def architecture(self) -> Architecture:
        config: Any = self.module.config
        return Architecture(self.name, len(self.layers()), config.num_attention_heads)


def patch_of(model: Any) -> Any:
    """The `Patch` that is installed on a model, or None."""
    return vars(model).get("attn_dispatch_patch")


def _recognised(model: Any, component: str) -> Transformer:
    # `torch.compile`, DistributedDataParallel and PEFT wrap the model.
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if name := next((c.__name__ for c in type(module).__mro__ if c.__name__ in MODELS), ""):
            return Transformer(module, component, name)
        if len(list(module.children())) != 1:
            break
    raise InvalidInputError(
        f"{type(model).__name__} is not a model whose attention attn_dispatch knows; expected one "
        f"of {', '.join(MODELS)}, or a pipeline with one as its `transformer`."
    )


def transformers_of(target: Any) -> list[Transformer]:
    """A model, or each transformer of a pipeline."""
    names = () if isinstance(target, nn.Module) else COMPONENTS
    parts = {name: part for name in names if (part := getattr(target, name, None)) is not None}
    found = [_recognised(part, name) for name, part in (parts or {"": target}).items()]
    if len({transformer.architecture for transformer in found}) > 1:
        raise InvalidInputError(
            "the pipeline's transformers differ in kind, layers or heads; pass each by itself."
        )
    return found[:1] if found[0].module is found[-1].module else found
