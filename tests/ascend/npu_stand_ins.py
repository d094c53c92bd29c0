"""CPU stand-ins for the vendor's ops, which assert the limits in docs/kernels/ascend.md.

They share nothing with the plugin or the core. Where the vendor promises nothing they fail or
give NaN, and an argument that they do not model is a TypeError. Like fused kernels, they sum in
fp32 and round weights and their gradients to the inputs' dtype.
"""

import math

import torch

HALVES = (torch.float16, torch.bfloat16)
MILLION = 1_000_000


def _check_operands(dtypes, scale, *tensors):
    assert tensors[0].dtype in dtypes, f"the vendor takes no {tensors[0].dtype}"
    assert len({tensor.dtype for tensor in tensors}) == 1, "dtypes must be equal"
    assert all(tensor.is_contiguous() for tensor in tensors), "operands must be contiguous"
    assert scale > 0, "the vendor's sources disagree on masking before or after scaling"


def _check_mask(mask, *shapes):
    if mask is not None:
        assert mask.dtype in (torch.bool, torch.uint8), f"a mask of {mask.dtype}"
        assert mask.shape in shapes, f"the mask is {mask.shape}; the vendor takes {shapes}"
        assert mask.is_contiguous(), "the mask must be contiguous"
        assert not mask.all(-1).any(), "a fully masked row is undefined"


def _masked(scores, mask):
    return scores if mask is None else scores.masked_fill_(mask.bool(), -math.inf)


def _softmax(scores, dtype):
    """Weights that are not yet normalised, and the max and the sum in eight lanes."""
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return weights.to(dtype).float(), *(t.repeat_interleave(8, -1) for t in (peak, total))


def _softmax_backward(scores, grad_weights, grad_out, out, peak, total):
    """The weights, and the gradient of the scores."""
    for lanes in (peak, total):
        assert lanes.dtype == torch.float32 and lanes.shape == (*scores.shape[:-1], 8)
        assert lanes.is_contiguous() and lanes.isfinite().all()
        assert (lanes == lanes[..., :1]).all(), "the eight lanes must be equal"
    weights = (scores - peak[..., :1]).exp() / total[..., :1]
    means = (grad_out.float() * out.float()).sum(-1, keepdim=True)
    return (t.to(out.dtype).float() for t in (weights, weights * (grad_weights - means)))


def _check_floyd(q, k_ij, v_ij, k_jk, v_jk, mask, scale):
    _check_operands(HALVES, scale, q, k_ij, v_ij, k_jk, v_jk)
    (b, h, n, m, d), k = q.shape, k_ij.shape[3]
    assert k_ij.shape == v_ij.shape == (b, h, n, k, d)
    assert k_jk.shape == v_jk.shape == (b, h, k, m, d)
    assert 1 <= b <= 2000 and 1 <= h <= 256, "too many rows or heads"
    assert d in (32, 64, 128), f"head size {d}"
    for size, step in ((n, 16), (m, 128), (k, 128)):
        assert 0 < size <= MILLION and size % step == 0, f"{size} is not aligned to {step}"
    _check_mask(mask, (b, 1, n, 1, k))


def _over_channels(pairs, ij, jk):
    first = torch.einsum("bhnmd,bhnkd->bhnmk", pairs.float(), ij.float())
    return first.add_(torch.einsum("bhnmd,bhkmd->bhnmk", pairs.float(), jk.float()))


def _over_pivots(weights, ij, jk):
    first = torch.einsum("bhnmk,bhnkd->bhnmd", weights, ij.float())
    return first.add_(torch.einsum("bhnmk,bhkmd->bhnmd", weights, jk.float()))


def npu_fused_floyd_attention(
    query_ik, key_ij, value_ij, key_jk, value_jk, atten_mask=None, scale_value=1.0
):
    _check_floyd(query_ik, key_ij, value_ij, key_jk, value_jk, atten_mask, scale_value)
    scores = _masked(_over_channels(query_ik, key_ij, key_jk) * scale_value, atten_mask)
    weights, peak, total = _softmax(scores, query_ik.dtype)
    out = _over_pivots(weights, value_ij, value_jk) / total[..., :1]
    return peak, total, out.to(query_ik.dtype)


def npu_fused_floyd_attention_backward(
    grad_output,
    query_ik,
    key_ij,
    value_ij,
    key_jk,
    value_jk,
    attention_out,
    softmax_max,
    softmax_sum,
    atten_mask=None,
    scale_value=1.0,
):
    _check_floyd(query_ik, key_ij, value_ij, key_jk, value_jk, atten_mask, scale_value)
    _check_operands(HALVES, scale_value, query_ik, grad_output, attention_out)
    assert grad_output.shape == attention_out.shape == query_ik.shape
    assert not torch.are_deterministic_algorithms_enabled(), "the backward is not deterministic"
    scores = _masked(_over_channels(query_ik, key_ij, key_jk) * scale_value, atten_mask)
    grad_weights = _over_channels(grad_output, value_ij, value_jk)
    weights, grad_scores = _softmax_backward(
        scores, grad_weights, grad_output, attention_out, softmax_max, softmax_sum
    )
    grad_scores *= scale_value
    grads = [_over_pivots(grad_scores, key_ij, key_jk)]
    for axes in ("bhnkd", "bhkmd"):
        for per_pivot, per_pair in ((grad_scores, query_ik), (weights, grad_output)):
            grads.append(torch.einsum(f"bhnmk,bhnmd->{axes}", per_pivot, per_pair.float()))
    return tuple(grad.to(query_ik.dtype) for grad in grads)


def _fusion_scores(q, k, v, head_num, layout, mask, scale, widest):
    _check_operands((*HALVES, torch.float32), scale, q, k, v)
    assert layout == "BNSD", "the only layout modelled"
    (b, n, sq, d), skv = q.shape, k.shape[2]
    assert k.shape == v.shape == (b, n, skv, d) and n == head_num
    assert 1 <= b <= 2 * MILLION and 1 <= n <= 256 and 1 <= d <= widest
    assert 1 <= sq <= MILLION and 1 <= skv <= MILLION
    _check_mask(mask, (sq, skv), (1, 1, sq, skv), (b, 1, sq, skv), (b, n, sq, skv))
    return _masked(q.float() @ k.float().mT * scale, mask)


def npu_fusion_attention(query, key, value, head_num, input_layout, atten_mask=None, scale=1.0):
    scores = _fusion_scores(query, key, value, head_num, input_layout, atten_mask, scale, 768)
    weights, peak, total = _softmax(scores, query.dtype)
    out = weights @ value.float() / total[..., :1]
    return out.to(query.dtype), peak, total, query.new_zeros(0), 0, 0, 0


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    softmax_max,
    softmax_sum,
    attention_in,
    atten_mask=None,
    scale_value=1.0,
):
    scores = _fusion_scores(query, key, value, head_num, input_layout, atten_mask, scale_value, 512)
    _check_operands([query.dtype], scale_value, dy, attention_in)
    assert dy.shape == attention_in.shape == query.shape
    weights, grad_scores = _softmax_backward(
        scores, dy.float() @ value.float().mT, dy, attention_in, softmax_max, softmax_sum
    )
    grad_q, grad_k = grad_scores @ key.float(), grad_scores.mT @ query.float()
    grads = (grad_q * scale_value, grad_k * scale_value, weights.mT @ dy.float())
    return *(grad.to(query.dtype) for grad in grads), None, torch.zeros(0)


def _sequences(tensor, layout, lengths):
    """Views `[N,S,any]` of each sequence, with whatever padding the layout gives it."""
    if layout == "BNSD":
        assert len(lengths) == len(tensor) and max(lengths) <= tensor.shape[2]
        return list(tensor)
    assert layout == "TND" and sum(lengths) == len(tensor), "lengths are not cumulative"
    return [sequence.transpose(0, 1) for sequence in tensor.split(lengths)]


def _sparse_scores(q, k, v, mask, block_shape, layouts, lengths, kv_heads, scale):
    """Yields each sequence's scores, and which keys each query sees.

    Keys that are not seen are multiplied all the same, so NaN in them spreads.
    """
    _check_operands(HALVES, scale, q, k, v)
    (x, y), (layout, kv_layout), heads = block_shape, layouts, q.shape[1]
    assert layout == kv_layout and q.ndim == len(layout) and k.shape == v.shape
    assert k.shape[1] == kv_heads and heads % kv_heads == 0 and k.shape[-1] == q.shape[-1]
    assert x > 0 and x % 16 == 0 and y > 0 and y % 128 == 0, f"blocks of {block_shape}"
    assert len(lengths[0]) == len(lengths[1]) and min(*lengths[0], *lengths[1]) > 0
    queries, keys = (_sequences(t, layout, n) for t, n in zip((q, k), lengths, strict=True))
    longest = [max(sequence.shape[1] for sequence in each) for each in (queries, keys)]
    assert mask.shape == (len(queries), heads, -(-longest[0] // x), -(-longest[1] // y))
    assert mask.is_contiguous() and ((mask == 0) | (mask == 1)).all()
    assert max(q.numel(), k.numel(), mask.numel()) < 2**31
    for own_q, own_k, own, sq, skv in zip(queries, keys, mask.bool(), *lengths, strict=True):
        assert sq == own_q.shape[1], "padded queries are not modelled"
        rows, columns = -(-sq // x), -(-skv // y)
        assert not own[:, rows:].any() and not own[..., columns:].any(), "a block past the end"
        assert own[:, :rows].any(-1).all(), "a row with no block is undefined"
        key_numbers = torch.arange(own_k.shape[1])
        seen = own[:, torch.arange(sq) // x][..., key_numbers // y] & (key_numbers < skv)
        scores = own_q.float() @ own_k.repeat_interleave(heads // kv_heads, 0).float().mT * scale
        yield scores + torch.where(seen, 0, -math.inf), seen


def npu_block_sparse_attention(
    query,
    key,
    value,
    block_sparse_mask,
    block_shape,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    q_input_layout="TND",
    kv_input_layout="TND",
    num_key_value_heads=1,
    scale_value=0.0,
    inner_precise=1,
    softmax_lse_flag=0,
):
    assert query.shape[-1] in (64, 128), f"head size {query.shape[-1]}"
    assert block_sparse_mask.dtype == torch.int8, f"a mask of {block_sparse_mask.dtype}"
    assert inner_precise == 0, "a softmax in fp16 may overflow"
    out, lse = torch.full_like(query, math.nan), torch.full((*query.shape[:-1], 1), math.nan)
    layouts, lengths = (
        (q_input_layout, kv_input_layout),
        (actual_seq_lengths, actual_seq_lengths_kv),
    )
    pattern = (block_sparse_mask, block_shape, layouts, lengths, num_key_value_heads, scale_value)
    for (scores, _), values, own_out, own_lse in zip(
        _sparse_scores(query, key, value, *pattern),
        _sequences(value, kv_input_layout, actual_seq_lengths_kv),
        *(_sequences(t, q_input_layout, actual_seq_lengths) for t in (out, lse)),
        strict=True,
    ):
        weights, peak, total = _softmax(scores, query.dtype)
        values = values.repeat_interleave(len(scores) // num_key_value_heads, 0)
        own_out.copy_(weights @ values.float() / total[..., :1])
        if softmax_lse_flag:
            own_lse.copy_((peak + total.log())[..., :1])
    return out, lse


def npu_block_sparse_attention_backward(
    d_out,
    query,
    key,
    value,
    attention_out,
    softmax_lse,
    block_sparse_mask,
    block_shape,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    q_input_layout,
    kv_input_layout,
    num_key_value_heads,
    scale_value,
):
    _check_operands([query.dtype], scale_value, d_out, attention_out)
    assert d_out.shape == attention_out.shape == query.shape
    assert softmax_lse.shape == (*query.shape[:-1], 1) and softmax_lse.is_contiguous()
    assert query.shape[-1] == 128, f"head size {query.shape[-1]}"
    assert query.shape[1] == num_key_value_heads, "A2 and A3 take no grouped heads"
    assert block_sparse_mask.dtype in (torch.bool, torch.uint8), "CANN refuses other masks"
    assert not torch.are_deterministic_algorithms_enabled(), "the backward is not deterministic"
    if kv_input_layout == "BNSD":
        assert set(actual_seq_lengths_kv) == {key.shape[2]}, "A2 and A3 ignore these lengths"
    grads = [torch.full_like(tensor, math.nan) for tensor in (query, key, value)]
    layouts, lengths = (
        (q_input_layout, kv_input_layout),
        (actual_seq_lengths, actual_seq_lengths_kv),
    )
    pattern = (block_sparse_mask, block_shape, layouts, lengths, num_key_value_heads, scale_value)
    of_queries = (d_out, query, attention_out, softmax_lse, grads[0])
    for (scores, seen), dy, q, out, lse, grad_q, k, v, grad_k, grad_v in zip(
        _sparse_scores(query, key, value, *pattern),
        *(_sequences(t, q_input_layout, actual_seq_lengths) for t in of_queries),
        *(_sequences(t, kv_input_layout, actual_seq_lengths_kv) for t in (key, value, *grads[1:])),
        strict=True,
    ):
        peak = lse.repeat_interleave(8, -1)
        weights, grad_scores = _softmax_backward(
            scores, dy.float() @ v.float().mT, dy, out, peak, torch.ones_like(peak)
        )
        grad_q.copy_(grad_scores @ k.float() * scale_value)
        unwritten = torch.where(seen.any(1), 0, math.nan)[..., None]
        grad_k.copy_(grad_scores.mT @ q.float() * scale_value + unwritten)
        grad_v.copy_(weights.mT @ dy.float() + unwritten)
    return tuple(grads)


def _unpaged(pool, table, page_size, lengths, kv_heads, queries):
    """`[B,N,S,D]`, from a pool of `[pages,page_size,N*D]` or `[pages,N,page_size,D]`."""
    if pool.ndim == 3:
        assert pool.shape[2] <= 65_535, "the last axis of the pool is too long"
        pool = pool.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    assert pool.shape[2] == page_size <= 512, f"pages of {page_size}"
    assert page_size % (16 if queries == 1 else 128) == 0, f"pages of {page_size}"
    assert table.dtype == torch.int32 and table.ndim == 2 and table.is_contiguous()
    assert table.min() >= 0 and table.max() < len(pool), "page numbers are not checked"
    assert sum(-(-length // page_size) for length in lengths) <= len(pool), "the pool is too small"
    return pool[table.long()].transpose(1, 2).flatten(2, 3)


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    input_layout,
    softmax_lse_flag,
    atten_mask=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
):
    _check_operands(HALVES, scale, query, key, value)
    assert key.shape == value.shape and softmax_lse_flag
    head_axis = {"BNSD": 1, "BSND": 2}[input_layout]
    q, lengths = query.movedim(head_axis, 1), actual_seq_lengths_kv
    (b, n, sq, d), kv_heads = q.shape, num_key_value_heads or num_heads
    if block_table is None:
        assert block_size == 0
        k, v = key.movedim(head_axis, 1), value.movedim(head_axis, 1)
    else:
        assert key.ndim == 3 or input_layout == "BNSD", "a 4-D pool needs BNSD queries"
        k, v = (_unpaged(t, block_table, block_size, lengths, kv_heads, sq) for t in (key, value))
    assert k.shape == (b, kv_heads, k.shape[2], d) and n == num_heads
    assert b <= 65_536 and n <= 256 and n % kv_heads == 0 and n // kv_heads <= 64
    assert d <= 512 and d % 16 == 0, f"head size {d}"
    assert k.shape[2] <= (262_144 if sq == 1 else 20_971_520), "too many keys"
    assert list(actual_seq_lengths) == [sq] * b and len(lengths) == b
    assert all(0 < length <= k.shape[2] for length in lengths), f"lengths {lengths}"
    if sparse_mode:
        assert sparse_mode in (3, 4) and atten_mask.shape == (2048, 2048)
        assert sq > 1, "a single query ignores the mode and its band"
        assert torch.equal(atten_mask, torch.arange(2048) > torch.arange(2048)[:, None])
    else:
        assert atten_mask is None, "the only mask modelled is the causal one"

    outs, lses = [], []
    for row, length in enumerate(lengths):
        keys, values = (t[row, :, :length].repeat_interleave(n // kv_heads, 0) for t in (k, v))
        ahead = torch.arange(length) - torch.arange(length - sq, length)[:, None]
        hidden = (ahead > next_tokens) | (-ahead > pre_tokens) if sparse_mode == 4 else ahead > 0
        scores = _masked(q[row].float() @ keys.float().mT * scale, hidden if sparse_mode else None)
        weights, peak, total = _softmax(scores, query.dtype)
        outs.append(weights @ values.float() / total[..., :1])
        lses.append((peak + total.log())[..., :1].nan_to_num(math.inf))
    return torch.stack(outs).movedim(1, head_axis).to(query.dtype), torch.stack(lses)
