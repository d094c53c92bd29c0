"""`calibrate`, and what a schedule does and stores."""

import dataclasses
import itertools
import json
import re

import pytest
import tiny_diffusers as tiny
import torch
from tiny_diffusers import CANVAS, PER_HEAD, TILE, WINDOW, assert_same, calls, results

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import Schedule, calibrate, sparsify

WINDOWS = ((tuple(PER_HEAD), (WINDOW,) * 2), (((1, 1, 1), (3, 3, 3)), tuple(PER_HEAD[::-1])))


def schedule_of(**changes):
    fields = {"tile": TILE, "canvas": CANVAS, "windows": WINDOWS, "timesteps": (900.0, 300.0)}
    return Schedule(**fields | changes)


def follows(model, timestep, layers, canvas=CANVAS):
    call = tiny.inputs("wan", canvas, timestep)
    masks = [tiny.mask_for("wan", list(windows), canvas) for windows in layers]
    assert_same(results(model, call), results(tiny.build("wan"), call, *masks))


@pytest.mark.parametrize("name", tiny.NAMES)
@torch.no_grad()
def test_calibrate_runs_dense_and_finds_the_cheapest_windows(name, capsys):
    model, steps = tiny.build(name), [tiny.inputs(name, timestep=t) for t in (300, 900)]
    with tiny.Masked(torch.ones_like(tiny.mask_for(name))) as watcher:
        for call in steps[::-1]:
            model(**call)
    dense = [model(**call)[0] for call in steps]
    with calibrate(model, recall=0.4, tile=TILE, samples=1000) as schedule:
        assert all(
            torch.equal(model(**call)[0], out) for call, out in zip(steps, dense, strict=True)
        )
    assert "Calibrating: 4 layers" in capsys.readouterr().err
    assert schedule.timesteps == pytest.approx((900, 300))
    assert schedule.canvas == tiny.canvas_of(name)

    sides = itertools.product((1,) if name == "flux" else (1, 3), (1, 3), (1, 3))
    masks = {window: tiny.mask_for(name, window)[0] for window in sides}
    densities = []
    for (step, layer), (q, k) in zip(itertools.product((0, 1), (0, 1)), watcher.seen, strict=True):
        scores = q @ k.mT / 4
        if name == "hunyuan":
            scores[0, ..., -2:] = -torch.inf
        for head, weights in enumerate(scores.softmax(-1).mean(0)):
            kept = {window: float((weights * mask).sum(1).mean()) for window, mask in masks.items()}
            chosen = schedule.windows[step][layer][head]
            assert schedule.recalls[step][layer][head] == pytest.approx(kept[chosen], abs=2e-4)
            assert masks[chosen].sum() == min(masks[w].sum() for w in masks if kept[w] >= 0.4)
            assert kept[chosen] >= 0.4
            densities.append(float(masks[chosen].float().mean()))
    assert schedule.density == pytest.approx(sum(densities) / 8)
    assert 1 <= schedule.speedup <= 1 / schedule.density


def test_an_earlier_pattern_rests_and_an_interrupted_schedule_is_empty(tmp_path):
    model = tiny.build("wan")
    handle = sparsify(model, tile=TILE, window=WINDOW)
    with pytest.raises(KeyboardInterrupt), calibrate(model, progress=False) as schedule:
        model(**tiny.inputs("wan"))
        raise KeyboardInterrupt
    follows(model, 900, [[WINDOW] * 2])
    assert calls(handle) == [(1, 0)] * 2
    for use in (
        lambda: schedule.save(tmp_path / "s.json"),
        lambda: sparsify(model, schedule=schedule),
    ):
        with pytest.raises(ad.InvalidInputError, match="empty"):
            use()


def test_a_saved_schedule_goes_by_the_nearest_timestep(tmp_path):
    recalls = (((0.9, 1.0),) * 2,) * 2
    schedule = schedule_of(model="WanTransformer3DModel", recalls=recalls, attention_share=0.5)
    schedule.save(path := tmp_path / "wan.json")
    assert Schedule.load(path) == schedule
    assert json.loads(path.read_text())["version"] == 1
    handle = sparsify(model := tiny.build("wan"), schedule=str(path))
    follows(model, 300, WINDOWS[1])
    assert "nearest" not in handle.report()
    for timestep, step in ((1000, 0), (601, 0), (599, 1), (0, 1)):
        follows(model, timestep, WINDOWS[step])
    assert "nearest" in handle.report()
    speedup = 1 / (0.5 + 0.5 * schedule.density)
    for fact in (f"{schedule.density:.1%}", "0.950 on average, 0.900 at least", f"{speedup:.2f}x"):
        assert fact in schedule.report()


def test_windows_keep_their_share_of_another_canvas(caplog):
    handle = sparsify(model := tiny.build("wan"), schedule=schedule_of())
    larger = (2, 4, 18)
    layers = [[(1, 1, 9), (2, 1, 3)], [(1, 1, 9)] * 2]
    follows(model, 900, layers, larger)
    assert "On 2x4x18" in caplog.text and "On 2x4x18" in handle.report()
    expected = [float(tiny.mask_for("wan", windows, larger).float().mean()) for windows in layers]
    assert schedule_of().densities(larger)[0] == pytest.approx(expected)
    assert "on 2x4x18" in schedule_of().report(larger)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"num_layers": 3}, {}, "has 3 layers of 2 heads"),
        ({"num_attention_heads": 1}, {}, "has 2 layers of 1 heads"),
        ({}, {"model": "FluxTransformer2DModel"}, "is for FluxTransformer2DModel"),
    ],
)
def test_a_schedule_is_checked_against_the_model(config, changes, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        sparsify(tiny.build("wan", **config), schedule=schedule_of(**changes))
    with pytest.raises(ad.InvalidInputError, match="the schedule's is"):
        sparsify(tiny.build("wan"), schedule=schedule_of(), tile=(2, 2, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "needs a later attn-dispatch"),
        ({"version": None}, "`version` is None"),
        ({"timestep": [900, 300]}, "the field 'timestep' is not one of"),
        ({"canvas": [2**31 - 1, 5, 6]}, "sides of at most 65536"),
        ({"timesteps": [900, 900]}, "each only once"),
        ({"timesteps": [True, 300]}, "`timesteps[0]`"),
        ({"timesteps": None, "components": ["transformer", "transformer_2"]}, "several"),
        ({"tile": None}, "`tile`"),
        ({"windows": []}, "`windows`"),
        ({"windows": [WINDOWS[0], WINDOWS[1][:1]]}, "`windows[1]`"),
        ({"windows": [[[[2, 1, 1]]]] * 2}, "`windows[0][0][0]` is [2, 1, 1]"),
        ({"timesteps": [900]}, "`timesteps`"),
        ({"timesteps": [900, "late"]}, "`timesteps[1]`"),
        ({"attention_share": 2}, "`attention_share`"),
        ("[]", "a JSON object"),
        ('{"version": 1, ', "cannot read"),
    ],
)
def test_a_damaged_file(changes, message, tmp_path):
    schedule_of().save(path := tmp_path / "s.json")
    whole = json.loads(path.read_text())
    path.write_text(changes if isinstance(changes, str) else json.dumps(whole | changes))
    with pytest.raises(ad.InvalidInputError, match=re.escape(message)) as error:
        Schedule.load(path)
    assert str(path) in str(error.value)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text[:20].encode())
        raise OSError("disk full")

    schedule_of().save(path := tmp_path / "s.json")
    monkeypatch.setattr(type(path), "write_text", write_half)
    with pytest.raises(OSError, match="disk full"):
        schedule_of(timesteps=(2, 1)).save(path)
    assert (Schedule.load(path), list(tmp_path.iterdir())) == (schedule_of(), [path])


def write_table(path, steps):
    """As FastVideo's `mask_strategy` files are laid out."""
    places = itertools.product(range(len(steps)), range(2), range(2))
    table = {f"{step}_{layer}_{head}": steps[step][layer][head] for step, layer, head in places}
    path.write_text(json.dumps(table, indent=4))
    return path


def test_a_fastvideo_table_counts_steps(tmp_path):
    path = write_table(tmp_path / "mask_strategy.json", WINDOWS)
    with pytest.raises(ad.InvalidInputError, match="canvas="):
        Schedule.load(path)
    schedule = Schedule.from_fastvideo(path, canvas=CANVAS, tile=TILE)
    assert schedule == schedule_of(timesteps=None)
    handle = sparsify(model := tiny.build("wan"), schedule=schedule)
    for timestep, step in ((990, 0), (990, 0), (980, 1), (970, 1), (990, 0)):
        follows(model, timestep, WINDOWS[step])
    assert "ends after 2 steps" in handle.report()
    timed = Schedule.from_fastvideo(
        path, canvas=CANVAS, tile=TILE, timesteps=torch.tensor([900, 300])
    )
    assert timed == dataclasses.replace(schedule, timesteps=(900, 300))


@pytest.mark.parametrize(
    ("full", "canvas"), [((5, 6, 10), (30, 48, 80)), ((3, 6, 10), (18, 48, 80))]
)
def test_the_published_tables_need_no_arguments(full, canvas, tmp_path):
    path = write_table(tmp_path / "t.json", [[[full] * 2] * 2, [[(1, 6, 10), (3, 3, 3)]] * 2])
    schedule = Schedule.load(path)
    assert (schedule.canvas, schedule.tile, schedule.recall) == (canvas, (6, 8, 8), None)
    sparse = (60 + 27) / 2 / (60 * full[0])
    assert schedule.densities() == [[1, 1], pytest.approx([sparse] * 2)]
    sparsify(tiny.build("hunyuan"), schedule=path)
    path.write_text(path.read_text().replace("1_0_1", "900000000_0_1"))
    with pytest.raises(ad.InvalidInputError, match="lacks the key 1_0_1"):
        Schedule.load(path)


def test_layers_measure_the_same_alone_and_together(monkeypatch):
    model, found = tiny.build("hunyuan", num_layers=2), []
    for layers in (1, 2, 8):
        monkeypatch.setattr("attn_dispatch.compat.diffusers._recall_sums._LAYERS_AT_ONCE", layers)
        with calibrate(model, recall=0.4, tile=TILE, progress=False) as schedule:
            for timestep, batch in ((900, 2), (900, 1), (300, 2)):
                with torch.inference_mode():
                    model(**tiny.inputs("hunyuan", timestep=timestep, batch=batch))
        found.append(schedule)
    for schedule in found[1:]:
        assert schedule.windows == found[0].windows
        assert_same(schedule.recalls, found[0].recalls)
