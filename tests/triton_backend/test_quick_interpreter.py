"""The tests' quicker interpreter computes, and refuses, what Triton's own does."""

import hashlib
import os
import sys

import pytest
import torch
from helpers import leaves, python

import attn_dispatch as ad
from attn_dispatch.testing import Maker

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no interpreter")


def digest():
    make = Maker(torch.float16, "cpu")
    names = ("q", "k_ij", "v_ij", "k_jk", "v_jk")
    graph = {name: make.randn(1, 1, 3, 3, 16).requires_grad_() for name in names}
    out = ad.floyd(**graph, softcap=5.0, backend="triton")
    results = [out, *torch.autograd.grad(out, leaves(graph), out)]
    cache = make.qkv(2, 1, 20, 16)
    results += ad.split_k(**cache, kv_lens=[20, 7], return_lse=True, backend="triton")
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in results)).hexdigest()


def test_results_are_the_same_bit_for_bit():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    stock = python(__file__, env=env)
    assert stock.stdout.strip() == digest(), stock.stderr


@triton.jit
def add(out, source, ADDED: tl.constexpr, WIDTH: tl.constexpr):
    values = tl.load(source + tl.arange(0, 2))
    tl.store(out + tl.arange(0, WIDTH), values + ADDED)


def test_equal_constants_of_other_types_promote_otherwise():
    out, odd = torch.empty(2, dtype=torch.float64), torch.full((2,), (1 << 24) + 2)
    for added, expected in ((1, (1 << 24) + 3), (1.0, (1 << 24) + 4), (1, (1 << 24) + 3)):
        add[(1,)](out, odd, added, 2)
        assert out.tolist() == [expected] * 2


def test_a_kernel_with_a_type_error_fails_every_time():
    for _ in range(2):
        with pytest.raises(triton.TritonError, match=r"incompatible dim|Cannot broadcast"):
            add[(1,)](torch.empty(4), torch.zeros(2), 1, 4)


if __name__ == "__main__":
    print(digest())
