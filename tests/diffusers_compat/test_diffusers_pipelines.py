"""Tiny whole pipelines, from embeddings to latents."""

import diffusers
import pytest
import tiny_diffusers as tiny
import torch
from tiny_diffusers import TEXT, TILE, WIDTH, WINDOW, assert_same, calls

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import Schedule, calibrate, sparsify

STEPS = 3


def pipeline(name, **parts):
    """It and a function that runs it with guidance, on the canvas of the tiny models."""
    flow, model = diffusers.FlowMatchEulerDiscreteScheduler(), tiny.build(name)
    parts = {
        "transformer": model,
        "scheduler": flow,
        "vae": None,
        "text_encoder": None,
        "tokenizer": None,
    } | parts
    embeds, pooled, mask = (
        torch.randn(2, 1, TEXT, WIDTH),
        torch.randn(1, WIDTH),
        torch.ones(1, TEXT),
    )
    call = {
        "prompt_embeds": embeds[0],
        "negative_prompt_embeds": embeds[1],
        "height": 80,
        "width": 96,
    }
    if name in ("hunyuan", "flux"):
        parts |= {"text_encoder_2": None, "tokenizer_2": None}
        call |= {
            "pooled_prompt_embeds": pooled,
            "negative_pooled_prompt_embeds": pooled,
            "true_cfg_scale": 2,
        }
    if name in ("hunyuan", "ltx"):
        call |= {"prompt_attention_mask": mask.tril(3), "negative_prompt_attention_mask": mask}
    if name == "cogvideox":
        parts["scheduler"] = diffusers.CogVideoXDDIMScheduler()
    if name == "ltx":
        call |= {"height": 160, "width": 192}
    if name != "flux":
        call["num_frames"] = 17 if name == "ltx" else 9
    kinds = {
        "wan": "Wan",
        "hunyuan": "HunyuanVideo",
        "cogvideox": "CogVideoX",
        "ltx": "LTX",
        "flux": "Flux",
    }
    pipe = getattr(diffusers, f"{kinds[name]}Pipeline")(**parts)
    pipe.set_progress_bar_config(disable=True)

    def run(**changes):
        fixed = {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
        return pipe(**call | fixed | {"num_inference_steps": STEPS} | changes, return_dict=False)[0]

    return pipe, run


@pytest.mark.parametrize("name", tiny.NAMES)
def test_repeated_runs_with_guidance(name):
    pipe, run = pipeline(name)
    per_step = 1 if name in ("cogvideox", "ltx") else 2  # Those two batch their guidance.
    masks = [None] * 2 * per_step + [tiny.mask_for(name)] * 2 * per_step * (STEPS - 1)
    with tiny.Masked(*masks):
        expected = run()
    handle = sparsify(pipe.transformer, tile=TILE, window=WINDOW, dense_steps=1)
    for _ in range(2):
        assert_same(run(), expected)
    assert calls(handle) == [(2 * per_step * (STEPS - 1), 2 * per_step)] * 2


def test_an_interrupted_run_and_a_scheduler_that_repeats_timesteps():
    def interrupt(pipe, step, timestep, tensors):
        raise KeyboardInterrupt

    pipe, run = pipeline("wan", scheduler=diffusers.FlowMatchHeunDiscreteScheduler())
    sparsify(pipe, tile=TILE, window=WINDOW, dense_steps=2)
    expected = run()
    assert len(set(pipe.scheduler.timesteps.tolist())) == STEPS < len(pipe.scheduler.timesteps)
    with pytest.raises(KeyboardInterrupt):
        run(callback_on_step_end=interrupt)
    assert torch.equal(run(), expected)


@pytest.mark.parametrize("by_token", [False, True])
def test_both_transformers_of_wan_2_2(by_token):
    second = tiny.build("wan", ffn_dim=8)
    pipe, run = pipeline("wan", transformer_2=second, boundary_ratio=0.6, expand_timesteps=by_token)
    handle = sparsify(pipe, tile=TILE, window=WINDOW, dense_steps=1)
    run()
    assert calls(handle) == [(0, 2)] * 2 + [(4, 0)] * 2
    assert handle.layers[2].name == "transformer_2.blocks.0.attn1"
    handle.remove()

    with calibrate(pipe, recall=0.3, tile=TILE, progress=False) as schedule:
        run()
    assert schedule.components == ("transformer", "transformer_2", "transformer_2")
    assert schedule.timesteps == pytest.approx(pipe.scheduler.timesteps.tolist())
    assert schedule.density < 0.5
    masks = [tiny.mask_for("wan", list(w)) for step in schedule.windows for w in step * 2]
    with tiny.Masked(*masks):
        expected = run()
    sparsify(pipe, schedule=schedule)
    assert_same(run(), expected)
    assert run(num_inference_steps=5, height=48).isfinite().all()


def wan_2_2():
    return pipeline("wan", transformer_2=tiny.build("wan", ffn_dim=8), boundary_ratio=0.6)


@pytest.mark.parametrize(
    ("given", "other"), [("transformer", "transformer_2"), ("transformer_2", "transformer")]
)
def test_a_transformer_that_is_left_dense_is_named(given, other, caplog):
    pipe, run = wan_2_2()
    handle = sparsify(getattr(pipe, given), tile=TILE, window=WINDOW)
    run()
    assert f"`{other}` runs some of the steps, and stays dense" in handle.report()
    assert caplog.text.count("stays dense") == 1

    caplog.clear()
    for name in (given, other):
        sparsify(getattr(pipe, name), tile=TILE, window=WINDOW)
    run()
    single, run = pipeline("wan")
    sparsify(single.transformer, tile=TILE, window=WINDOW)
    run()
    assert "stays dense" not in caplog.text


def test_a_schedule_of_one_transformer_serves_that_one(caplog):
    pipe, run = wan_2_2()
    with calibrate(pipe.transformer, recall=0.3, tile=TILE, progress=False) as schedule:
        run()
    assert "`transformer_2` runs some of the steps, and is not measured" in caplog.text
    assert (schedule.timesteps, schedule.components) == ((1000,), ("transformer",))
    masks = [tiny.mask_for("wan", list(windows)) for windows in schedule.windows[0] * 2]
    with tiny.Masked(*masks, *[None] * 8):
        expected = run()
    sparsify(pipe.transformer, schedule=schedule)
    assert_same(run(), expected)
    with pytest.raises(ad.InvalidInputError, match="no step of `transformer_2`"):
        sparsify(pipe, schedule=schedule)
    handle = sparsify(pipe.transformer_2, schedule=schedule)
    run()
    assert "no step of `transformer_2`" in handle.report()


def test_a_transformer_takes_only_its_own_steps_of_a_pipelines_schedule():
    pipe, run = wan_2_2()
    schedule = Schedule(
        tile=TILE,
        canvas=tiny.CANVAS,
        windows=[[[window] * 2] * 2 for window in ((1, 1, 1), WINDOW)],
        timesteps=(610, 10),
        components=("transformer", "transformer_2"),
    )
    with tiny.Masked(*[None] * 4, *[tiny.mask_for("wan")] * 8):
        expected = run()
    sparsify(pipe.transformer_2, schedule=schedule)
    assert_same(run(), expected)
