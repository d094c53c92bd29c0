"""Each model in bf16 on the fast kernels, against the stock model under a dense mask."""

import copy

import pytest
import tiny_diffusers as tiny
import torch
from tiny_diffusers import PER_HEAD, results
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_dispatch.compat.diffusers import calibrate, sparsify

pytestmark = pytest.mark.gpu
CANVAS, TILE = (7, 18, 26), (2, 4, 8)


def on_gpu(name, dtype, timestep=900.0):
    def moved(key, value):
        if not torch.is_tensor(value):
            return value
        cast = value.is_floating_point() and key not in ("timestep", "guidance")
        return value.bfloat16().to("cuda", dtype) if cast else value.cuda()

    model = torch.nn.Module.to(tiny.build(name, 128).bfloat16(), "cuda", dtype)
    return model, {k: moved(k, v) for k, v in tiny.inputs(name, CANVAS, timestep).items()}


def gap(got, expected):
    """Of the output, and of all gradients together."""
    pairs = [[t[0].flatten(), torch.cat([g.flatten() for g in t[1:]])] for t in (got, expected)]
    return torch.stack(
        [(a - b).float().norm() / b.float().norm() for a, b in zip(*pairs, strict=True)]
    )


@pytest.mark.parametrize("name", tiny.NAMES)
def test_bf16_errs_no_more_than_under_a_dense_mask(name):
    mask = tiny.mask_for(name, PER_HEAD, CANVAS, TILE)
    exact = results(*on_gpu(name, torch.float32), mask)
    model, call = on_gpu(name, torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):  # Torch 2.11's default gives Flux NaN gradients here.
        masked = results(model, call, mask)
    handle = sparsify(model, tile=TILE, window=PER_HEAD)
    assert (gap(results(model, call), exact) <= 2 * gap(masked, exact)).all()
    assert {backend for layer in handle.layers for backend in layer.backends} <= {"sm90", "triton"}


@pytest.mark.parametrize("pattern", [{"window": PER_HEAD}, {"top_k": 4}], ids=["window", "top_k"])
def test_compiled_blocks_train_as_eager_ones(pattern):
    torch.compiler.reset()
    model, call = on_gpu("hunyuan", torch.bfloat16)
    sparsify(model, tile=TILE, **pattern, dense_layers=1)
    expected = results(model, call)
    model.enable_gradient_checkpointing()
    for blocks in (model.transformer_blocks, model.single_transformer_blocks):
        blocks[0].compile(fullgraph=True, backend="aot_eager")
    assert (gap(results(model, call), expected) < 0.02).all()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_inductor_follows_a_calibrated_schedule(mode):
    torch.compiler.reset()
    model, _ = on_gpu("wan", torch.bfloat16)
    steps = [on_gpu("wan", torch.bfloat16, timestep)[1] for timestep in (900.0, 500.0)]
    with calibrate(model, tile=TILE, recall=0.05, progress=False) as schedule:
        model(**steps[0])
    assert 0 < schedule.attention_share < 1
    handle = sparsify(model, schedule=schedule, dense_steps=1)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for call in steps * 3:
        got, expected = (run(**call)[0].float() for run in (compiled, eager))
        assert (got - expected).norm() < 0.02 * expected.norm()
    assert tiny.calls(handle) == [(3, 3)] * 2


@torch.no_grad()
def test_a_padded_text_mask_is_read_once_a_call():
    model, call = on_gpu("hunyuan", torch.bfloat16)
    sparsify(model, tile=TILE, window=PER_HEAD)
    model(**call)
    block = model.single_transformer_blocks[0]
    block.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    block.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode(0), always_call=True)
    assert model(**call)[0].isfinite().all()
