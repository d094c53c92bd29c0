"""Nothing stays dense silently."""

import re

import diffusers
import pytest
import tiny_diffusers as tiny
import torch
from helpers import python
from tiny_diffusers import TILE, WINDOW, calls

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import calibrate, sparsify


def refused(message):
    return pytest.raises(ad.InvalidInputError, match=re.escape(message))


def sparse(name, **options):
    sparsify(model := tiny.build(name), tile=TILE, window=WINDOW, **options)
    return model


def test_an_unknown_model():
    with torch.device("meta"):
        unknown = diffusers.WanVACETransformer3DModel(num_layers=1, vace_layers=[0])
    for model in (unknown, torch.nn.Linear(1, 1), None):
        with refused(f"{type(model).__name__} is not a model"):
            sparsify(model, top_p=0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no pattern"),
        ({"window": WINDOW, "top_p": 0.9}, "window and top_p"),
        ({"window": (3, 3)}, "`window` is (3, 3)"),
        ({"window": [WINDOW] * 3}, "each of the 2 heads"),
        ({"window": WINDOW, "tile": (0, 1, 1)}, "`tile`"),
        ({"top_p": 90}, "`top_p`"),
        ({"top_k": 0.2}, "`top_k`"),
        ({"top_k": 1, "dense_steps": -1}, "`dense_steps`"),
        ({"top_k": 1, "dense_layers": 2}, "leaves none of the 2 layers"),
        ({"top_k": 1, "allow_8bit": "no"}, "`allow_8bit`"),
        ({"top_k": 1, "backend": "flash"}, "flash"),
        ({"schedule": 3}, "a Schedule or a path"),
        ({"schedule": "missing.json"}, "missing.json"),
    ],
)
def test_a_bad_argument_leaves_the_earlier_pattern(options, message):
    model = tiny.build("wan")
    handle = sparsify(model, tile=TILE, window=WINDOW)
    with refused(message):
        sparsify(model, **options)
    model(**tiny.inputs("wan"))
    assert calls(handle) == [(1, 0)] * 2


@pytest.mark.parametrize(
    ("name", "keyword"), [("flux", "joint_attention_kwargs"), ("cogvideox", "attention_kwargs")]
)
def test_a_mask_from_the_caller(name, keyword):
    mask = tiny.mask_for(name)[None]
    with refused("`attention_mask` (torch.bool [1, 1,"):
        sparse(name)(**tiny.inputs(name), **{keyword: {"attention_mask": mask}})


@pytest.mark.parametrize("hidden", [[90], [89, *range(90, 96)]], ids=["hole", "video"])
def test_a_mask_that_hides_more_than_the_end_of_the_text(hidden):
    def hide(block, args):
        return *args[:3], args[3].index_fill(3, torch.tensor(hidden), False), *args[4:]

    model = sparse("hunyuan")
    model.single_transformer_blocks[0].register_forward_pre_hook(hide)
    with refused("cannot honour"):
        model(**tiny.inputs("hunyuan"))


def test_tokens_that_do_not_fit_the_canvas():
    model = sparse("cogvideox")
    model.patch_embed.register_forward_hook(lambda _, __, out: torch.cat([out, out[:, :30]], 1))
    with refused(
        "has 126 queries and 126 keys; expected 96 tokens: the canvas of 3x5x6, 6 of text"
    ):
        model(**tiny.inputs("cogvideox"))


@pytest.mark.parametrize(
    "change", [torch.zeros_like, lambda ids: ids.roll(1, 0), lambda ids: ids[:, [0, 2, 1]]]
)
def test_positions_that_are_no_canvas(change):
    call = tiny.inputs("flux")
    with refused("`img_ids` does not list one canvas"):
        sparse("flux")(**call | {"img_ids": change(call["img_ids"])})
    coordinates = change(tiny.positions(tiny.CANVAS)).T.expand(2, -1, -1)
    with refused("`video_coords` does not list one canvas"):
        sparse("ltx")(**tiny.inputs("ltx"), video_coords=coordinates)


def test_calls_without_a_canvas_or_a_step():
    with refused("`num_frames`"):
        sparse("ltx")(**tiny.inputs("ltx") | {"height": None})
    with refused("called outside the model"):
        sparse("wan").forward(**tiny.inputs("wan"))
    for timestep, message in (([1.0, 2.0], "several timesteps"), ([torch.nan] * 2, "finite")):
        with refused(message):
            sparse("wan", dense_steps=1)(
                **tiny.inputs("wan") | {"timestep": torch.tensor(timestep)}
            )
    with refused("no centre"):
        sparsify(model := tiny.build("wan"), tile=TILE, window=(2, 1, 1))
        model(**tiny.inputs("wan"))


@pytest.mark.parametrize(
    ("treat", "error", "message"),
    [
        (lambda mask: None, ad.InvalidInputError, "Custom ignored its mask"),
        (lambda mask: torch.logical_not(mask), ad.InvalidInputError, "applies `logical_not`"),
        (lambda mask: mask.float(), AttributeError, "reads `float` of its mask"),
    ],
)
def test_a_processor_that_does_not_hand_on_its_mask(treat, error, message):
    model = sparse("wan")

    class Custom(type(model.blocks[1].attn1.processor)):
        def __call__(self, attn, hidden, text, mask, rotary):
            return super().__call__(attn, hidden, text, treat(mask), rotary)

    model.blocks[1].attn1.set_processor(Custom())
    with pytest.raises(error, match=message):
        model(**tiny.inputs("wan"))


def test_a_window_that_covers_the_canvas_says_so(caplog):
    model = tiny.build("wan")
    handle = sparsify(model, window=(3, 3, 3))
    for _ in range(2):
        model(**tiny.inputs("wan"))
    assert calls(handle) == [(0, 2)] * 2
    assert caplog.text.count("covers the 3x5x6 canvas in tiles of 4x8x8") == 1
    assert "covers the 3x5x6 canvas" in handle.report()


@pytest.mark.parametrize(("name", "blocks"), [("wan", 23), ("cogvideox", 22)])
def test_a_choice_of_every_block_says_so(name, blocks):
    model = tiny.build(name, num_layers=1)
    for options in ({"top_k": blocks - 1}, {"top_k": blocks}, {"top_p": 1}):
        handle = sparsify(model, tile=TILE, **options)
        model(**tiny.inputs(name))
        dense = handle.layers[0].density == pytest.approx(1)
        assert (
            dense
            == ("attention is dense" in handle.report())
            == (blocks - 1 not in options.values())
        )


def test_calibrations_that_measure_nothing_of_use():
    model = tiny.build("wan")
    with refused("never saw layer 0"), calibrate(model, progress=False):
        pass
    with refused("saw 3x5x6 and then 3x6x5"), calibrate(model, progress=False):
        for canvas in ((3, 5, 6), (3, 6, 5)):
            model(**tiny.inputs("wan", canvas))
    with refused("not finite in step 0, layer 0"), calibrate(model, tile=TILE, progress=False):
        model(**tiny.inputs("wan") | {"hidden_states": torch.full((2, 4, 3, 10, 12), torch.nan)})
    for options in ({"recall": 0}, {"samples": 0}, {"tile": 4}):
        with refused(f"`{next(iter(options))}`"), calibrate(model, **options):
            pass


def test_schedules_need_no_diffusers():
    code = "import sys; sys.modules['diffusers'] = None; import attn_dispatch.compat.diffusers"
    assert python("-c", code).returncode == 0


def test_windows_by_head_where_a_rank_has_some_of_the_heads():
    model = tiny.build("flux")
    model.register_to_config(num_attention_heads=4)
    sparsify(model, tile=TILE, window=[WINDOW] * 4)
    with refused("has 2 of the model's 4 heads"):
        model(**tiny.inputs("flux"))
