"""The library's two functions in plain PyTorch, which assert the contract of its manual.

Like its kernels, they multiply a hidden key's values by 0, so a NaN there spreads.
"""

import math

import torch

HALF, BRAIN = torch.float16, torch.bfloat16


def _has_kernel(generation, backward, block, dtype, head_size):
    if backward:
        narrow = generation // 10 in (10, 11) and block == 128 and head_size == 64
        return generation < 120 and dtype == BRAIN and (head_size == 128 or narrow)
    if generation >= 120:
        return head_size == 128
    if generation >= 100 and block == 64:
        return (dtype, head_size) == (BRAIN, 128)
    return head_size in (64, 96, 128)


class Library:
    def __init__(self, architecture):
        self.generation = int(architecture.removeprefix("sm_"))
        self.calls = []
        """The tensors and keywords of each call."""

    def _accept(self, tensors, keywords, backward):
        """The tensors as `[B,H,S,D]`."""
        self.calls.append((tensors, keywords))
        block, sizes = keywords["sparse_block_size"], keywords["block_sizes"]
        assert all(t.is_contiguous() and t.dtype in (HALF, BRAIN) for t in tensors)
        assert not any(t.requires_grad or t.data_ptr() % 16 for t in tensors)
        tensors = [t.transpose(1, 2) if keywords["layout"] == "bshd" else t for t in tensors]
        assert len({t.shape[1] for t in tensors}) == 1
        assert all(t.shape[2] % block == 0 for t in tensors)
        assert _has_kernel(self.generation, backward, block, tensors[0].dtype, tensors[0].shape[3])
        assert keywords["softmax_scale"] > 0 or self.generation == 90
        if sizes is not None:
            assert sizes.dtype == torch.int32 and sizes.is_contiguous()
            assert sizes.ndim == 1 or self.generation // 10 in (9, 12)
            assert (self.generation, backward, block) != (110, True, 128)
        return tensors

    @staticmethod
    def _scores(q, k, keywords):
        lists, counts = keywords["q2k_block_index"], keywords["q2k_block_nums"]
        block, sizes = keywords["sparse_block_size"], keywords["block_sizes"]
        key_blocks = k.shape[2] // block
        assert lists.dtype == counts.dtype == torch.int32
        assert lists.shape[:3] == counts.shape == (*q.shape[:2], q.shape[2] // block)
        assert 0 <= counts.min() <= counts.max() <= lists.shape[3]
        active = torch.arange(lists.shape[3]) < counts[..., None]
        times = ((lists[..., None] == torch.arange(key_blocks)) & active[..., None]).sum(3)
        assert torch.equal(times.clamp(max=1).sum(3), counts), "repeated, or out of range"
        sizes = torch.full((key_blocks,), block) if sizes is None else sizes
        sizes = sizes.view(-1, 1, 1, key_blocks)
        assert ((times == 0) | ((sizes >= 1) & (sizes <= block))).all()
        seen = (torch.arange(block) < (times * sizes)[..., None]).flatten(3)
        scores = keywords["softmax_scale"] * (q.double() @ k.double().mT)
        return scores.masked_fill(~seen.repeat_interleave(block, 2), -math.inf)

    def block_sparse_attention_forward(self, *qkv, **keywords):
        assert keywords["allow_empty_block_nums"] or keywords["q2k_block_nums"].min() > 0
        q, k, v = self._accept(qkv, keywords, backward=False)
        scores = self._scores(q, k, keywords)
        lse = scores.logsumexp(3)
        weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
        return torch.empty_like(q).copy_(weights @ v.double()).as_strided(
            qkv[0].shape, qkv[0].stride()
        ), lse.float()

    def block_sparse_attention_backward(self, *tensors, **keywords):
        *tensors, lse = tensors
        tensors += [keywords[f"d{name}_tensor"] for name in "qkv"]
        *inputs, dq, dk, dv = self._accept(tensors, keywords, backward=True)
        assert lse.is_contiguous() and lse.shape == dq.shape[:3]
        assert not keywords["q2k_block_index"].is_inference()
        upstream, q, k, v, out = (t.double() for t in inputs)
        weights = (self._scores(q, k, keywords) - lse.nan_to_num(neginf=0)[..., None]).exp()
        slopes = weights * (upstream @ v.mT - (upstream * out).sum(3, keepdim=True))
        dq.copy_(keywords["softmax_scale"] * slopes @ k)
        dk.copy_(keywords["softmax_scale"] * slopes.mT @ q)
        dv.copy_(weights.mT @ upstream)
