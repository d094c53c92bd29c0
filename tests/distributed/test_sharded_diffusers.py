"""Sparsified diffusers models under diffusers' own context parallelism."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import calibrate, sparsify


def parallel(model, **config):
    import diffusers

    # Diffusers takes a rank's device number modulo this.
    with (
        mock.patch("torch.accelerator.device_count", lambda: 1),
        mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**config))
    return model


def ulysses(name):
    import tiny_diffusers as tiny

    stock, call = tiny.build(name), tiny.inputs(name)
    model, mask = tiny.build(name), tiny.mask_for(name, tiny.PER_HEAD)
    sparsify(model, tile=tiny.TILE, window=tiny.PER_HEAD)
    parallel(model, ulysses_degree=2)
    if name == "ltx":  # Under Ulysses its stock cross-attention has neither mask nor backward.
        call["encoder_attention_mask"] = None
        tiny.assert_same(model(**call)[0], tiny.results(stock, call, mask)[0])
    else:
        out, *grads = tiny.results(model, call)
        for grad in grads:
            dist.all_reduce(grad)
        tiny.assert_same([out, *grads], tiny.results(stock, call, mask))

    schedules = []
    for each in (stock, model):
        with calibrate(each, recall=0.4, tile=tiny.TILE, progress=False) as schedule:
            each(**call)
        schedules.append(schedule)
    assert schedules[0].windows == schedules[1].windows
    tiny.assert_same(schedules[0].recalls, schedules[1].recalls)
    for options in ({"schedule": schedule}, {"tile": tiny.TILE, "top_k": 2, "dense_layers": 1}):
        for each in (stock, model):
            sparsify(each, **options)
        tiny.assert_same(model(**call), stock(**call))


@pytest.mark.parametrize("name", ["wan", "flux", "ltx"])
def test_ulysses_with_windows_by_head(worlds, name):
    worlds[2].run(ulysses, name)


@torch.no_grad()
def compiled_blocks():
    import tiny_diffusers as tiny

    model, call = tiny.build("wan"), tiny.inputs("wan")
    with tiny.Masked(tiny.mask_for("wan", tiny.PER_HEAD)):
        expected = model(**call)
    sparsify(parallel(model, ulysses_degree=2), tile=tiny.TILE, window=tiny.PER_HEAD)
    model.blocks[1].compile(fullgraph=True, backend="eager")
    tiny.assert_same(model(**call), expected)


def test_ulysses_in_a_compiled_block(worlds):
    worlds[2].run(compiled_blocks)


@torch.no_grad()
def uneven():
    import tiny_diffusers as tiny

    canvas, windows = (1, 5, 6), [*tiny.PER_HEAD, (1, 3, 1)]
    model, call = tiny.build("flux", num_attention_heads=3), tiny.inputs("flux", canvas)
    call["encoder_hidden_states"] = call["encoder_hidden_states"][:, :5]
    call["txt_ids"] = call["txt_ids"][:5]
    with tiny.Masked(tiny.window_mask(canvas, tiny.TILE, windows, 5)):
        expected = model(**call)
    sparsify(
        parallel(model, ulysses_degree=2, ulysses_anything=True), tile=tiny.TILE, window=windows
    )
    tiny.assert_same(model(**call), expected)


def test_ulysses_with_uneven_text_and_heads(worlds):
    worlds[2].run(uneven)


def ring():
    import tiny_diffusers as tiny

    sparsify(model := tiny.build("wan"), top_p=0.9)
    parallel(model, ring_degree=2)
    for use in (lambda: model(**tiny.inputs("wan")), lambda: sparsify(model, top_p=0.9)):
        with pytest.raises(ad.InvalidInputError, match="ring attention"):
            use()


def test_ring_attention_is_refused(worlds):
    worlds[2].run(ring)
