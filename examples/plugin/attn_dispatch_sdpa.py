"""An example backend: `split_k` on PyTorch's `scaled_dot_product_attention`.

It gives decoding a fused kernel on any device for which torch has one. Certify it with

    attn-dispatch check --backend sdpa
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.plugin import (
    Backend,
    Kernel,
    Problem,
    Result,
    SplitKArgs,
    Target,
    hookimpl,
)

MOST_QUERIES = 64


def _visible(args: SplitKArgs) -> Tensor:
    """Which keys each query sees: `[B,1,Sq,Smax]`."""
    starts, ends = (bound.view(-1, 1, 1, 1) for bound in args.key_range())
    keys = torch.arange(args.capacity, device=args.q.device)
    lag = torch.arange(args.q.shape[2], 0, -1, device=args.q.device)[:, None]
    return (starts <= keys) & (keys <= ends - (lag if args.causal else torch.ones_like(lag)))


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    """Fill the buffers in `result`. The core has validated `args` and allocated the buffers."""
    args = args.without_repeated_heads()
    group = args.q.shape[1] // args.k.shape[1]
    # The queries of a group become rows of one matrix, so that their keys are read once.
    q = args.q.unflatten(1, (-1, group)).flatten(2, 3)
    visible = _visible(args).repeat(1, 1, group, 1)
    # Padding may hold NaN, and a mask does not stop 0 * NaN.
    used = visible.any(2)[..., None]
    k, v = torch.where(used, args.k, 0), torch.where(used, args.v, 0)

    # Some of SDPA's kernels take only a positive scale, so its sign goes into the queries.
    signed = q * ((args.scale > 0) - (args.scale < 0))
    out = scaled_dot_product_attention(signed, k, v, visible, scale=abs(args.scale) or 1.0)
    empty = ~visible.any(3, keepdim=True)
    result.out.copy_(out.masked_fill(empty, 0).reshape(result.out.shape))

    # SDPA keeps its LSE to itself, so it is worked out only when something will read it.
    if "return_lse" in problem.options or problem.gradients:
        scores = args.scale * q.to(result.lse.dtype) @ k.to(result.lse.dtype).mT
        lse = scores.masked_fill(~visible, -math.inf).logsumexp(-1)
        result.lse.copy_(lse.reshape(result.lse.shape))


def objections(problem: Problem) -> Iterator[str]:
    """Limits that no field of `Kernel` can state. `problem.args` holds meta tensors."""
    if problem.args.q.shape[2] > MOST_QUERIES:
        yield f"takes at most {MOST_QUERIES} queries, because it builds their whole mask"


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    kernel = Kernel(
        op="split_k",
        direction="forward",  # With no backward of its own, it gets one from another backend.
        run=forward,
        rank=50,  # Above `reference` (0), below `triton` (100).
        targets=[Target()],
        dtypes=[torch.float16, torch.bfloat16, torch.float32, torch.float64],
        # `page_table` is not listed, so paged calls go elsewhere.
        options={"kv_lens", "kv_starts", "causal", "num_splits", "return_lse"},
        deterministic=True,
        capturable=True,  # It reads no tensor on the host, so CUDA graphs may hold it.
        requires={"torch": ">=2.11"},
        check=objections,
    )
    return [Backend(name="sdpa", api_version=1, kernels=[kernel])]
