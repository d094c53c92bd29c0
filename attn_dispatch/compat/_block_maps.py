"""FastVideo's functions that are given their blocks, as a map or as lists.

Each returns the output and attn_dispatch's LSE: the natural logarithm, `[B,H,Sq]`.
`allow_8bit` goes to the op.
"""

import torch
from torch import Tensor

import attn_dispatch as ad


def _attend(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, tokens: int, allow_8bit: bool
) -> tuple[Tensor, Tensor]:
    out, lse = ad.block_sparse(
        q,
        k,
        v,
        block_map.bool(),
        kv_block_sizes=sizes,
        block_size=tokens,
        allow_8bit=allow_8bit,
        return_lse=True,
    )
    return out, lse


def heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[B,H,S,D]` views of `[B,S,H,D]`."""
    if not q.ndim == k.ndim == v.ndim == 4:
        raise mismatch(q, k, v, "[B,S,H,D]")
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def mismatch(q: Tensor, k: Tensor, v: Tensor, expected: str) -> ad.InvalidInputError:
    shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
    return ad.InvalidInputError(f"`q`, `k` and `v` have shapes {shapes}; expected {expected}.")


def _attend_bshd(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, tokens: int, allow_8bit: bool
) -> tuple[Tensor, Tensor]:
    out, lse = _attend(*heads_first(q, k, v), block_map, sizes, tokens, allow_8bit)
    return out.transpose(1, 2).contiguous(), lse


def _tokens_in_block(k: Tensor, blocks: int) -> int:
    """64, unless the keys fill that many blocks of 128, which FastVideo's sm_100 kernel takes."""
    return 128 if k.ndim == 4 and 0 < k.shape[2] == 128 * blocks else 64


def _key_blocks(k: Tensor, sizes: Tensor) -> int:
    is_tensor = isinstance(sizes, Tensor)
    if is_tensor and sizes.ndim and k.ndim == 4:
        blocks = sizes.shape[-1]
        if blocks == -(-k.shape[2] // _tokens_in_block(k, blocks)):
            return blocks
    came = f"has shape {list(sizes.shape)}" if is_tensor else f"is of type {type(sizes).__name__}"
    raise ad.InvalidInputError(
        f"`variable_block_sizes` {came}, and `k` has shape {list(k.shape)}; expected a tensor with "
        "one entry for each block of 64 or 128 keys of [B,H,S,D]."
    )


def block_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor,
    variable_block_sizes: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention between the 64-token blocks that `block_map` chooses (nonzero = attend).

    Returns the output and attn_dispatch's LSE: the natural logarithm, `[B,H,Sq]`.
    """
    tokens = _tokens_in_block(k, block_map.shape[-1] if block_map.ndim else 0)
    return _attend(q, k, v, block_map, variable_block_sizes, tokens, allow_8bit)


def block_sparse_attn_from_indices(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn`, with a list of distinct key blocks for each query block.

    Args:
        q2k_idx: `[B,H,query blocks,width]`. Entries past a list's length may be anything.
        q2k_num: `[B,H,query blocks]`: the lengths of the lists.
    """
    integers = not any(t.is_floating_point() or t.dtype == torch.bool for t in (q2k_idx, q2k_num))
    if not integers or q2k_idx.ndim not in (3, 4) or q2k_idx.shape[:-1] != q2k_num.shape:
        raise ad.InvalidInputError(
            f"`q2k_idx` is {q2k_idx.dtype} {list(q2k_idx.shape)} and `q2k_num` {q2k_num.dtype} "
            f"{list(q2k_num.shape)}; expected integers, [B,H,query blocks,width] and the same "
            "without the width."
        )
    blocks, numbers = _key_blocks(k, variable_block_sizes), q2k_idx.long()
    places = torch.arange(numbers.shape[-1], device=numbers.device)
    listed = (places < q2k_num.to(numbers.device)[..., None]) & (numbers >= 0) & (numbers < blocks)
    # What is not listed goes to a spare column, so that nothing waits for the device.
    block_map = numbers.new_zeros((*q2k_num.shape, blocks + 1), dtype=torch.bool)
    block_map = block_map.scatter(-1, numbers.where(listed, blocks), True)[..., :blocks]
    on_host = q2k_idx.is_cpu and type(q2k_idx) is Tensor and not torch.compiler.is_compiling()
    if on_host and not torch.equal(block_map.sum(-1), q2k_num.long().cpu()):
        raise ad.InvalidInputError(
            "A row of `q2k_idx` does not start with as many blocks as `q2k_num` says; expected "
            f"distinct numbers from 0 to {blocks - 1}."
        )
    return block_sparse_attn(
        q, k, v, block_map.to(q.device), variable_block_sizes, allow_8bit=allow_8bit
    )


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn` with blocks of 128 tokens."""
    return _attend(
        q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128, allow_8bit
    )


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn` with blocks of 256 tokens."""
    return _attend(
        q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256, allow_8bit
    )


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn_128` on `[B,S,H,D]`, as the output is. The LSE stays `[B,H,Sq]`."""
    return _attend_bshd(
        q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128, allow_8bit
    )


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
    *,
    allow_8bit: bool = False,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn_256` on `[B,S,H,D]`, as the output is. The LSE stays `[B,H,Sq]`."""
    return _attend_bshd(
        q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256, allow_8bit
    )
