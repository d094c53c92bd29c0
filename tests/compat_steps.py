"""One small call of each compat function, for the tests that compile them."""

import itertools
from types import SimpleNamespace

import torch

from attn_dispatch.compat import fastvideo, floydnet, torch_npu, xformers

D = 64


class Data:
    """Random inputs. `size` changes the shapes, and `step` only the contents."""

    def __init__(self, device, dtype, size, step):
        self.device, self.dtype, self.size = device, dtype, size
        self.generator = torch.Generator().manual_seed(step)

    def values(self, count, *shape, train=True):
        drawn = torch.randn(count, *shape, generator=self.generator)
        return [x.to(self.device, self.dtype, copy=True).requires_grad_(train) for x in drawn]

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).int().to(self.device)

    def pairs(self, train=True):
        nodes = 8 * self.size
        dropped = self.integers(0, 4, 2, 1, nodes, 1, nodes) == 0
        return self.values(5, 2, 3, nodes, nodes, D, train=train), dropped


def pivotal_attention(data):
    tensors, dropped = data.pairs()
    return floydnet.pivotal_attention, (*tensors, dropped)


def pivotal_attention_with_a_float_mask(data):
    tensors, dropped = data.pairs()
    return floydnet.pivotal_attention, (*tensors, dropped * -1e9, 0.0, None, 1e9, 30.0)


def _npu_forward(tensors, dropped):
    return torch_npu.npu_fused_floyd_attention(*tensors, atten_mask=dropped, scale_value=0.125)


def _npu_backward(tensors, dropped):
    *statistics, out = _npu_forward(tensors, dropped)
    return torch_npu.npu_fused_floyd_attention_backward(
        tensors[0], *tensors, out, *statistics, atten_mask=dropped, scale_value=0.125
    )


def npu_forward(data):
    return _npu_forward, data.pairs()


def npu_backward(data):
    return _npu_backward, data.pairs(train=False)


def block_sparse_attn(data):
    blocks = data.size + 1
    block_map = data.integers(0, 2, 1, 2, blocks, blocks) + torch.eye(blocks, device=data.device)
    tensors = data.values(3, 1, 2, 64 * blocks, D)
    return fastvideo.block_sparse_attn, (*tensors, block_map, data.integers(1, 65, blocks))


def _sliding(data, shape, video):
    tensors = data.values(3, 1, 2, video + 8 * data.size, D)
    windows = [(1, 1, 1), (1, 2, 3)]
    return fastvideo.sliding_tile_attention, (*tensors, windows, 3 * data.size, True, shape)


def sliding_tile_attention(data):
    return _sliding(data, "6x8x16", 768)


def sliding_tile_attention_with_short_tiles(data):
    return _sliding(data, "2x9x10", 180)


def _video_block(tiles, *tensors):
    q, k, v, gate = map(tiles.pad, tensors)
    sizes = tiles.block_sizes
    # Every block is kept, since compiled code may round near ties another way.
    return tiles.unpad(fastvideo.video_sparse_attn(q, k, v, sizes, sizes, 99, (4, 4, 4), gate))


def video_sparse_attn(data):
    tiles = fastvideo.VideoTiles((3, 4, 4 * data.size + 1), device=data.device)
    return _video_block, (tiles, *data.values(4, 1, 2, 12 * tiles.canvas[2], D))


def _video_block_that_tiles(video):
    tiles = fastvideo.VideoTiles(video.shape[2:5], device=video.device)
    return _video_block(tiles, *[video.flatten(2, 4)] * 4)


def video_sparse_attn_with_new_tiles(data):
    return _video_block_that_tiles, data.values(1, 1, 2, 3, 5, 4 * data.size + 1, D)


# The fields of xFormers' classes that we read. They go by name, so xFormers need not be installed.
class BlockDiagonalCausalWithOffsetPaddedKeysMask(SimpleNamespace):
    pass


class PagedBlockDiagonalPaddedKeysMask(SimpleNamespace):
    pass


class BlockDiagonalLocalAttentionPaddedKeysMask(SimpleNamespace):
    pass


class BlockDiagonalCausalWithOffsetGappyKeysMask(SimpleNamespace):
    pass


def _decode(data, kind, starts, **fields):
    rows, padding = len(starts) - 1, 32 * data.size
    queries = SimpleNamespace(
        seqstart=torch.tensor(starts, device=data.device),
        seqstart_py=starts,
        max_seqlen=max(b - a for a, b in itertools.pairwise(starts)),
    )
    keys = SimpleNamespace(
        seqlen=data.integers(4, padding, rows),
        padding=padding,
        seqstart=data.integers(0, padding, rows + 1),
        seqstart_py=[rows * padding],
    )
    [q] = data.values(1, 1, starts[-1], 2, 4, D, train=False)
    k, v = data.values(2, 1, rows * padding, 2, 1, D, train=False)
    cache = (tensor.expand(-1, -1, -1, 4, -1) for tensor in (k, v))
    bias = kind(q_seqinfo=queries, k_seqinfo=keys, **fields)
    return xformers.memory_efficient_attention_forward, (q, *cache, bias)


def xformers_unequal_queries(data):
    return _decode(data, BlockDiagonalCausalWithOffsetPaddedKeysMask, [0, 1, 4, 6])


def xformers_paged(data):
    table = data.integers(0, 6 * data.size, 3, 2 * data.size)
    kind = PagedBlockDiagonalPaddedKeysMask
    return _decode(data, kind, [0, 1, 2, 3], block_tables=table, page_size=16)


def xformers_local(data):
    kind = BlockDiagonalLocalAttentionPaddedKeysMask
    return _decode(data, kind, [0, 3, 4, 7], window_left=9, window_right=1)


def _merged(q, k, v, gappy, added):
    parts = [xformers.memory_efficient_attention_partial(q, k, v, b) for b in (gappy, added)]
    return xformers.merge_attentions([out for out, _ in parts], [lse for _, lse in parts])


def xformers_merged_parts(data):
    _, (q, k, v, gappy) = _decode(data, BlockDiagonalCausalWithOffsetGappyKeysMask, [0, 2, 4, 6])
    [added] = data.values(1, 1, 1, 1, 6, k.shape[1], train=False)
    return _merged, (q, k, v, gappy, added.expand(-1, 2, 4, -1, -1))


STEPS = [
    pivotal_attention,
    pivotal_attention_with_a_float_mask,
    npu_forward,
    npu_backward,
    block_sparse_attn,
    sliding_tile_attention,
    sliding_tile_attention_with_short_tiles,
    video_sparse_attn,
    video_sparse_attn_with_new_tiles,
    xformers_unequal_queries,
    xformers_paged,
    xformers_local,
    xformers_merged_parts,
]


def results(function, arguments):
    """Copies of the outputs, and of the gradients of all that requires one."""
    returned = function(*arguments)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    flat = [x for given in arguments for x in (given if isinstance(given, list) else [given])]
    leaves = [x for x in flat if torch.is_tensor(x) and x.requires_grad]
    copies = [out.detach().clone() for out in outputs]
    if not leaves:
        return copies
    tracked = [out for out in outputs if out.requires_grad]
    upstream = [
        torch.arange(out.numel(), device=out.device).view(out.shape).cos() for out in tracked
    ]
    grads = torch.autograd.grad(
        tracked, leaves, [g.to(o) for g, o in zip(upstream, tracked, strict=True)]
    )
    return copies + [grad.clone() for grad in grads]
