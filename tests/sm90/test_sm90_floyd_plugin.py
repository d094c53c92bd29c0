"""What the small-graph kernels take and decline, and which tensors they read in place."""

import dataclasses

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch_sm90 import abi, calls, floyd, limits


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def choice(nodes=(40, 40, 40), batch=48, head_size=64, dtype=torch.bfloat16, **options):
    i, k, j = nodes
    q, ij, jk = (meta(batch, 4, *pair, head_size, dtype=dtype) for pair in ((i, k), (i, j), (j, k)))
    return ad.explain("floyd", q.requires_grad_(), ij, ij, jk, jk, device="h100", **options)


def reasons(chosen):
    return "; ".join(r for v in chosen.verdicts if v.backend == "sm90" for r in v.reasons)


def test_floydnets_calls_are_taken():
    options = {"mask": meta(48, 1, 40, 1, 40, dtype=torch.bool), "dropout_p": 0.1, "softcap": 5.0}
    chosen = choice(**options, lengths=meta(48, dtype=torch.int32), bias=meta(40))
    assert (chosen.backend, chosen.backward_backend) == ("sm90", "sm90")


@pytest.mark.parametrize(
    ("nodes", "changes", "backend"),
    [
        (48, {}, "sm90"),
        (49, {}, "triton"),
        (56, {}, "triton"),
        (57, {}, "sm90"),
        (57, {"batch": 12}, "triton"),
        (57, {"lengths": meta(48, dtype=torch.int32)}, "triton"),
        (53, {"batch": 4}, "sm90"),
        (53, {"return_lse": True}, "sm90"),
        (53, {"head_size": 128, "dtype": torch.float16}, "sm90"),
        (53, {"head_size": 128}, "triton"),
        (53, {"head_size": 136}, "sm90"),
    ],
)
def test_triton_takes_the_graphs_whose_clusters_pack_badly(nodes, changes, backend):
    chosen = choice((nodes,) * 3, **changes)
    assert (chosen.backend, chosen.backward_backend) == (backend, backend)
    assert ("slower here" in str(chosen)) == (backend == "triton")


def test_a_learned_bias_goes_back_through_triton():
    assert choice(bias=meta(40).requires_grad_()).backward_backend == "triton"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"nodes": (65, 4, 4)}, "at most 64 nodes"),
        ({"nodes": (4, 65, 4)}, "at most 64 nodes"),
        ({"nodes": (4, 4, 65)}, "at most 64 nodes"),
        ({"head_size": 20}, "head sizes 8 to 256 in steps of 8, not 20"),
        ({"scale": -1e20}, "`scale`"),
        ({"softcap": 1e-20}, "`softcap`"),
        ({"softcap": 1e20}, "`softcap`"),
        ({"batch": 2**29}, "2147483648 heads"),
    ],
)
def test_limits_have_reasons(changes, reason):
    assert reason in reasons(choice(**changes))


def test_a_part_of_a_card_takes_only_portable_clusters():
    def declined(nodes):
        problem = choice((nodes,) * 3).problem
        device = dataclasses.replace(problem.device, multiprocessors=16)
        return "".join(limits.check_floyd(dataclasses.replace(problem, device=device)))

    assert declined(32) == ""
    assert "at most 32 nodes" in declined(33)


def test_an_empty_batch_has_no_objection():
    assert reasons(choice(batch=0)) == ""


def test_only_graphs_that_interleave_are_limited_in_number():
    def declined(tensor):
        return reasons(ad.explain("floyd", *[tensor] * 5, device="h100"))

    assert declined(meta(2**14, 4, 40, 40, 64)) == ""
    assert "spreads over" in declined(meta(40, 40, 2**14, 4, 64).permute(2, 3, 0, 1, 4))


def test_slices_and_expanded_tensors_are_read_in_place():
    projection = torch.empty(2, 6, 6, 5, 4, 16, dtype=torch.float16).permute(3, 0, 4, 1, 2, 5)
    assert floyd.addressable(view := projection[3]) == (view, (11520, 16, 1920, 320))
    assert floyd.addressable(view := view[:1, :, :1].expand(2, 4, 6, 6, 16))[0] is view


@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat[1:97].view(1, 2, 2, 3, 8),
        lambda flat: flat[:96].view(1, 2, 2, 8, 3).mT,
        lambda flat: flat[:144].view(1, 2, 2, 3, 12)[..., :8],
    ],
)
def test_other_views_are_copied_but_not_expanded(view):
    tensor = view(torch.arange(200, dtype=torch.float16)).expand(5, 2, 2, 3, 8)
    copy, strides = floyd.addressable(tensor)
    assert torch.equal(copy, tensor)
    assert (copy.data_ptr() % 16, strides) == (0, (0, 48, 24, 8))


@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16])
def test_a_repeated_call_follows_new_addresses_alignments_and_strides(bias_dtype):
    problem = choice((2, 2, 2), batch=1, head_size=8, dropout_p=0.5, scale=3.0).problem
    fields = [name for name, kind in abi.AttnFloydCall._fields_ if kind is abi.AttnPairTensor]
    flat, earlier = torch.zeros(12, 144, dtype=torch.bfloat16), []
    for step, start in enumerate((0, 8, 1, 16, 0, 8, 1, 16)):
        pairs = [row[start : start + 128].view(1, 4, 2, 2, 8) for row in flat]
        if step > 3:
            pairs[5 + step % 2] = pairs[5 + step % 2].transpose(2, 3)
        options = {
            "mask": torch.ones(1, 1, 2, 1, 2, dtype=torch.bool),
            "bias": torch.full((1, 4, 1, 1, 2), step, dtype=bias_dtype),
            "seed": torch.tensor([step]),
            "lengths": torch.tensor([2]),
        }
        args = problem.args._replace(**dict(zip(fields[:5], pairs, strict=False)), **options)
        lse, grad_lse = torch.zeros(1), None if step % 2 else torch.zeros(1)
        call, used, others = floyd.prepared(
            problem, abi.BACKWARD, args, pairs, (lse, None, grad_lse)
        )
        earlier.append((args, lse, grad_lse, others))  # So that no address comes twice.
        for name, tensor in zip(fields, used, strict=True):
            assert getattr(call, name).data == tensor.data_ptr() and tensor.data_ptr() % 16 == 0
            assert getattr(call, name).strides[1:] == list(tensor.stride()[1:4])
        bias = others[1]
        assert bias.dtype == torch.float32 and bias.eq(step).all()
        assert (call.bias.data, call.bias.strides[:]) == (bias.data_ptr(), [0, 2, 0, 0, 1])
        assert (call.mask.data, call.mask.strides[:]) == (args.mask.data_ptr(), [0, 0, 2, 0, 1])
        assert (call.lengths.data, call.lengths.element_bytes) == (args.lengths.data_ptr(), 8)
        assert (call.seed, call.lse, call.row_max) == (args.seed.data_ptr(), lse.data_ptr(), None)
        assert call.grad_lse == (None if grad_lse is None else grad_lse.data_ptr())
        assert (call.scale, call.keep_scale, call.drop_below) == (3, 2, 2**31)


def test_nodes_too_far_apart_are_copied():
    tensor = meta(2**32).as_strided((1, 1, 2, 2, 8), (0, 0, 2**30, 8, 1))
    assert floyd.addressable(tensor)[1] == (0, 0, 16, 8)
    assert calls.strides_of(floyd.score_term(tensor, tensor.dtype)) == (0, 0, 16, 8, 1)


def test_a_bias_is_widened_but_not_expanded():
    bias = torch.arange(6, dtype=torch.bfloat16).view(2, 1, 1, 1, 3).expand(2, 4, 5, 5, 3)
    copy = floyd.score_term(bias, torch.float32)
    assert torch.equal(copy.expand_as(bias), bias.float())
    assert calls.strides_of(copy) == (3, 0, 0, 0, 1)
    assert floyd.score_term(copy, torch.float32) is copy


@pytest.mark.parametrize(
    ("nodes", "changes", "backend"),
    [
        (33, {}, "triton"),
        (32, {}, "sm90"),
        (33, {"head_size": 128}, "sm90"),
        (33, {"batch": 1}, "sm90"),
        (33, {"return_lse": True}, "sm90"),
    ],
)
def test_triton_takes_the_larger_graphs_whose_bias_is_learned(nodes, changes, backend):
    chosen = choice((nodes,) * 3, bias=meta(nodes).requires_grad_(), **changes)
    assert (chosen.backend, chosen.backward_backend) == (backend, "triton")


def test_deterministic_mode_leaves_a_learned_bias_on_the_fast_kernels():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        chosen = choice(bias=meta(40).requires_grad_())
    finally:
        torch.use_deterministic_algorithms(before)
    assert chosen.problem.deterministic
    assert chosen.forward.label == chosen.backward.label == "triton (fast)"
