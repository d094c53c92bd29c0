"""What the library has kernels for, by the source of nvidia-cudnn-frontend 1.35.1."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from attn_dispatch.plugin import Direction


class Format(NamedTuple):
    """The inputs of one of its kernels."""

    block: int
    dtypes: tuple[torch.dtype, ...]
    head_sizes: tuple[int, ...]
    short_blocks: bool = True
    """Whether it can hide the last keys of a block."""

    def __str__(self) -> str:
        dtypes = " or ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        sizes = "/".join(map(str, self.head_sizes))
        return (
            f"{'' if self.short_blocks else 'full '}blocks of {self.block} in {dtypes} at {sizes}"
        )


class Architecture(NamedTuple):
    formats: Mapping[Direction, tuple[Format, ...]]
    """Larger blocks first."""
    sizes_by_entry: bool = True
    """Whether each batch entry may have its own numbers of valid keys."""
    any_scale: bool = False
    """Elsewhere some kernels take a row's maximum before they scale it."""


_BOTH, _BF16 = (torch.float16, torch.bfloat16), (torch.bfloat16,)
_BF16_64 = Format(64, _BF16, (128,))

_HOPPER = Architecture(
    {
        "forward": (Format(128, _BOTH, (64, 96, 128)), Format(64, _BOTH, (64, 96, 128))),
        "backward": (Format(128, _BF16, (128,)), _BF16_64),
    },
    any_scale=True,
)
_GEFORCE = Architecture(
    {"forward": (Format(128, _BOTH, (128,)), Format(64, _BOTH, (128,))), "backward": ()}
)


def _with_tensor_memory(*, short_backward: bool) -> Architecture:
    return Architecture(
        {
            "forward": (Format(128, _BOTH, (64, 96, 128)), _BF16_64),
            "backward": (Format(128, _BF16, (64, 128), short_backward), _BF16_64),
        },
        sizes_by_entry=False,
    )


ARCHITECTURES = {
    "sm_90": _HOPPER,
    "sm_100": _with_tensor_memory(short_backward=True),
    "sm_103": _with_tensor_memory(short_backward=True),
    "sm_110": _with_tensor_memory(short_backward=False),
    "sm_120": _GEFORCE,
    "sm_121": _GEFORCE,
}
