"""A sparsified model under `torch.compile`."""

import pytest
import tiny_diffusers as tiny
import torch
from helpers import backend, kernel
from tiny_diffusers import PER_HEAD, TILE, WINDOW, assert_same, calls, results
from torch._dynamo.testing import CompileCounterWithBackend

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import Schedule, calibrate, sparsify


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("name", tiny.NAMES)
def test_whole_model_in_training(name, counter):
    model, call = tiny.build(name), tiny.inputs(name)
    expected = results(model, call, None, tiny.mask_for(name, PER_HEAD))
    handle = sparsify(model, tile=TILE, window=PER_HEAD, dense_layers=1)
    assert_same(results(torch.compile(model, fullgraph=True, backend=counter), call), expected)
    assert calls(handle) == [(0, 1), (1, 0)]


def test_chosen_blocks_with_checkpointing(counter):
    model, call = tiny.build("flux"), tiny.inputs("flux")
    sparsify(model, tile=TILE, top_k=2)
    expected = results(model, call)
    model.enable_gradient_checkpointing()
    model.set_attention_backend("_native_math")
    assert_same(results(torch.compile(model, fullgraph=True, backend=counter), call), expected)


@pytest.mark.parametrize("regional", [False, True])
@torch.no_grad()
def test_one_graph_serves_every_step_and_layer(regional, counter):
    windows = [[PER_HEAD, [WINDOW] * 2], [PER_HEAD[::-1], [(3, 3, 3)] * 2], [[(1, 1, 1)] * 2] * 2]
    timesteps = (900, 600, 300)
    model, stock = tiny.build("wan"), tiny.build("wan")
    model.set_attention_backend("_native_math")
    sparsify(
        model,
        schedule=Schedule(tile=TILE, canvas=tiny.CANVAS, windows=windows, timesteps=timesteps),
    )
    if regional:
        model.compile_repeated_blocks(fullgraph=True, backend=counter)
    else:
        model = torch.compile(model, fullgraph=True, backend=counter)
    for timestep, layers in zip(timesteps, windows, strict=True):
        call = tiny.inputs("wan", timestep=timestep)
        with tiny.Masked(*(tiny.mask_for("wan", window) for window in layers)):
            expected = stock(**call)
        assert_same(model(**call), expected)
        if timestep == timesteps[0]:
            frames = counter.frame_count
    assert counter.frame_count == frames <= (1 if regional else 2)  # Our hook may be a frame.


@torch.no_grad()
def test_code_that_is_already_compiled_follows(counter):
    model, call = tiny.build("wan", num_layers=1), tiny.inputs("wan")
    with tiny.Masked(tiny.mask_for("wan")):
        expected = model(**call)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    dense = compiled(**call)
    with calibrate(compiled, tile=TILE, progress=False) as schedule:
        assert_same(compiled(**call), dense)
    assert schedule.timesteps == (900,)
    handle = sparsify(compiled, tile=TILE, window=WINDOW)
    assert_same(compiled(**call), expected)
    handle.remove()
    assert_same(compiled(**call), dense)


@torch.no_grad()
def test_a_new_canvas_with_as_many_tokens_needs_no_new_graph(counter):
    model, stock = tiny.build("wan"), tiny.build("wan")
    sparsify(model, tile=TILE, window=WINDOW)
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    for canvas in ((3, 5, 6), (3, 6, 5)):
        call = tiny.inputs("wan", canvas)
        with tiny.Masked(tiny.mask_for("wan", canvas=canvas)):
            expected = stock(**call)
        assert_same(model(**call), expected)
    assert counter.frame_count == 1


@torch.no_grad()
def test_dynamic_shapes(counter):
    model, stock = tiny.build("ltx", num_layers=1), tiny.build("ltx", num_layers=1)
    sparsify(model, tile=TILE, window=WINDOW)
    model = torch.compile(model, fullgraph=True, backend=CompileCounterWithBackend("eager"))
    for canvas in ((3, 5, 6), (2, 7, 5)):
        call = tiny.inputs("ltx", canvas)
        with tiny.Masked(tiny.mask_for("ltx", canvas=canvas)):
            expected = stock(**call)
        assert_same(model(**call), expected)


def test_the_backward_is_the_forwards_partner(counter):
    model, log = tiny.build("ltx", num_layers=1), []
    sparsify(model, tile=TILE, window=WINDOW)
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    with backend("rival", kernel("sliding_tile", "backward", log)):
        with ad.use_backend("reference"):
            out = model(**tiny.inputs("ltx"))[0]
        out.sum().backward()
        assert log == []
        model(**tiny.inputs("ltx"))[0].sum().backward()
        assert log == ["backward"]


def test_export_is_refused():
    model = tiny.build("wan", num_layers=1)
    sparsify(model, tile=TILE, window=WINDOW)
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(model, (), tiny.inputs("wan"))
