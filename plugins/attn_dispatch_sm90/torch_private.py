"""The private names of torch that this plugin uses, each with a slower public fallback."""

from collections.abc import Callable

import torch


def _public_stream_handle(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


# torch.cuda.current_stream takes as long as a small kernel runs.
stream_handle: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_stream_handle
)
