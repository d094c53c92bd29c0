"""Sparsified models equal stock ones under a dense mask, whatever else is done to them."""

import copy
import io
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import accelerate
import diffusers
import peft
import pytest
import tiny_diffusers as tiny
import torch
from helpers import backend, kernel
from tiny_diffusers import CANVAS, PER_HEAD, TEXT, TILE, WINDOW, assert_same, calls, results
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attn_dispatch as ad
from attn_dispatch.compat._chosen_blocks import chosen_block_attention
from attn_dispatch.compat.diffusers import sparsify
from attn_dispatch.compat.diffusers._models import MODELS

every_model = pytest.mark.parametrize("name", tiny.NAMES)


def check(name, model, stock=None, call=None, mask=None):
    """`model` is sparsified with `WINDOW`."""
    call, stock = call or tiny.inputs(name), stock or tiny.build(name)
    mask = tiny.mask_for(name) if mask is None else mask
    assert_same(results(model, call), results(stock, call, mask))


def sparse(name, **changes):
    model = tiny.build(name, **changes)
    return model, sparsify(model, tile=TILE, window=WINDOW)


@every_model
def test_windows_by_head_at_two_resolutions(name):
    model, stock = tiny.build(name), tiny.build(name)
    handle = sparsify(model, tile=TILE, window=PER_HEAD)
    densities = []
    for canvas in (CANVAS, (4, 7, 3)):
        call, mask = tiny.inputs(name, canvas), tiny.mask_for(name, PER_HEAD, canvas)
        check(name, model, stock, call, mask)
        assert (model(**call)[0] - stock(**call)[0]).abs().max() > 1e-3
        densities.append(float(mask.float().mean()))
    for layer in handle.layers:
        assert layer[1:] == (("reference",), pytest.approx(sum(densities) / 2), 4, 0)
        assert layer.name in handle.report()


@every_model
def test_chosen_blocks(name):
    model, call = tiny.build(name), tiny.inputs(name)
    dense = results(model, call)
    sparsify(model, tile=TILE, top_k=1000)
    assert_same(results(model, call), dense)
    handle = sparsify(model, tile=TILE, top_p=0.3)

    class Chosen(tiny.Masked):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                q, k, v = args or [kwargs[n] for n in ("query", "key", "value")]
                if k.shape[2] == self.tokens:
                    options = {"canvas": tiny.canvas_of(name), "tile": TILE, "top_p": 0.3}
                    text = {"text_len": [4, TEXT]} if name == "hunyuan" else {"text_first": True}
                    return chosen_block_attention(q, k, v, **options, **text)[0]
            return function(*args, **(kwargs or {}))

    stock = tiny.build(name)
    with Chosen(tiny.mask_for(name)):
        out = stock(**call)[0]
    assert_same(results(model, call), [out, *tiny.gradients_of(stock, out)])
    assert all(0 < layer.density < 0.8 for layer in handle.layers)


@every_model
def test_remove_restores_the_model_and_a_second_sparsify_replaces_the_first(name):
    def state(model):
        parts = [*model.modules(), *model.attn_processors.values()]
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return [(type(part), sorted(vars(part))) for part in parts], hooks

    model, call = tiny.build(name), tiny.inputs(name)
    before, dense = state(model), model(**call)[0]
    first = sparsify(model, tile=TILE, top_k=1)
    second = sparsify(model, tile=TILE, window=WINDOW)
    first.remove()
    check(name, model)
    assert (calls(first), calls(second)) == ([(0, 0)] * 2, [(1, 0)] * 2)
    second.remove()
    second.remove()
    assert state(model) == before
    assert torch.equal(model(**call)[0], dense)


@pytest.mark.parametrize("name", [*tiny.NAMES, "wan wrapped", "hunyuan selective"])
def test_a_checkpoint_recomputes_under_its_own_call(name):
    name, _, how = name.partition(" ")
    model, stock = tiny.build(name), tiny.build(name)
    handle = sparsify(model, tile=TILE, window=WINDOW, dense_steps=1)
    if how == "selective":
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        model.enable_gradient_checkpointing(
            partial(checkpoint, use_reentrant=False, context_fn=contexts)
        )
    elif how == "wrapped":
        model.blocks = torch.nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    else:
        model.enable_gradient_checkpointing()
    other = (3, 6, 5)
    steps = tiny.inputs(name), tiny.inputs(name, timestep=500), tiny.inputs(name, other, 100)
    outs = [model(**call)[0] for call in steps]
    masks = [], [tiny.mask_for(name)], [tiny.mask_for(name, canvas=other)]
    for call, out, mask in zip(steps, outs, masks, strict=True):
        assert_same([out, *tiny.gradients_of(model, out)], results(stock, call, *mask))
    assert calls(handle) == [(2, 1)] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model_keeps_each_calls_step(reentrant):
    model, call = tiny.build("wan", num_layers=1), tiny.inputs("wan")
    sparsify(model, tile=TILE, window=WINDOW, dense_steps=1)

    def step(latents, timestep):
        return model(latents, torch.full((2,), timestep), call["encoder_hidden_states"])[0]

    def sample(step, timesteps=(900, 600, 300)):
        noise = latents = call["hidden_states"].clone().requires_grad_()
        for timestep in timesteps:
            latents = step(latents, timestep)
        return noise, latents.square().sum()

    runs = []
    for each in (step, checkpointed := partial(checkpoint, step, use_reentrant=reentrant)):
        noise, loss = sample(each)
        loss.backward()
        runs.append(noise.grad)
    assert_same(*runs)
    _, loss = sample(checkpointed)
    sample(step, [950])
    with pytest.raises(ad.InvalidInputError, match="timestep 300 after another run"):
        loss.backward()


def test_a_call_from_another_thread_keeps_its_canvas_to_itself():
    (model, _), other = sparse("flux"), tiny.inputs("flux", (1, 6, 5))
    expected, got = model(**other), []

    def call_meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            got.extend(pool.submit(model, **other).result())

    hook = model.x_embedder.register_forward_hook(call_meanwhile)
    check("flux", model)
    assert_same(got, list(expected))


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora(lora_first):
    def with_lora(model):
        torch.manual_seed(3)
        model.add_adapter(
            peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
        )
        return model

    model = with_lora(tiny.build("wan")) if lora_first else tiny.build("wan")
    sparsify(model, tile=TILE, window=WINDOW)
    call = tiny.inputs("wan") | {"attention_kwargs": {"scale": 0.5}}
    check("wan", model if lora_first else with_lora(model), with_lora(tiny.build("wan")), call)


def test_a_peft_model_is_looked_into():
    config = peft.LoraConfig(r=2, target_modules=["to_q"])
    model, stock = (peft.get_peft_model(tiny.build("wan"), config) for _ in range(2))
    sparsify(model, tile=TILE, window=WINDOW)
    check("wan", model, stock)


@pytest.mark.parametrize("name", ["wan", "cogvideox", "flux"])
def test_fused_projections(name):
    (model, _), stock = sparse(name), tiny.build(name)
    for each in (model, stock):
        each.fuse_qkv_projections()
    check(name, model, stock)


def test_new_processors_and_backends_leave_it_sparse_and_outlive_it():
    from diffusers.models.transformers.transformer_wan import WanAttnProcessor

    model, handle = sparse("wan")
    model.set_attn_processor(WanAttnProcessor())
    check("wan", model)
    for chosen in ("_native_math", "native", "flex"):
        model.set_attention_backend(chosen)
        check("wan", model)
    handle.remove()
    assert {p._attention_backend for p in model.attn_processors.values()} == {"flex"}


def test_processors_that_were_swapped_out_get_their_backend_back():
    model = tiny.build("flux")
    model.set_attention_backend("_native_math")
    earlier = list(model.attn_processors.values())
    handle = sparsify(model, tile=TILE, window=WINDOW)
    model(**tiny.inputs("flux"))
    model.set_attn_processor(type(earlier[0])())
    handle.remove()
    assert list(map(vars, earlier)) == [{"_attention_backend": "_native_math"}] * 2


def test_dense_calls_run_on_the_users_backend(monkeypatch):
    from diffusers.models import attention_dispatch

    registered, seen = attention_dispatch._AttentionBackendRegistry._backends, []
    math = registered["_native_math"]
    monkeypatch.setitem(registered, "_native_math", lambda **k: seen.append(k) or math(**k))
    model = tiny.build("flux")
    handle = sparsify(model, tile=TILE, window=WINDOW, dense_layers=1)
    with attention_dispatch.attention_backend("_native_math"):
        model(**tiny.inputs("flux"))
    assert len(seen) == 1
    handle.remove()
    assert [vars(processor) for processor in model.attn_processors.values()] == [{}, {}]


@pytest.mark.parametrize("how", ["accelerate", "groups", "broadcast"])
@torch.no_grad()
def test_hooks_of_offloading_and_caching(how):
    (model, handle), call = sparse("wan"), tiny.inputs("wan")
    expected = model(**call)
    if how == "accelerate":
        accelerate.cpu_offload(model, "cpu")
    elif how == "groups":
        model.enable_group_offload("cpu", num_blocks_per_group=1)
    else:
        model.enable_cache(
            diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
        )
    for _ in range(2):
        assert_same(model(**call), expected)
    assert calls(handle) == [(2 if how == "broadcast" else 3, 0)] * 2


def test_copies_are_sparse_by_themselves_and_saved_weights_are_stock(tmp_path):
    model, handle = sparse("wan")
    model(**tiny.inputs("wan"))
    torch.save(model, pickled := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    model.save_pretrained(tmp_path)
    handle.remove()
    for twin in copies:
        check("wan", twin)
        sparsify(twin, top_k=1).remove()
    assert calls(handle) == [(1, 0)] * 2
    for dense in (*copies, type(model).from_pretrained(tmp_path)):
        assert_same(dense(**tiny.inputs("wan")), model(**tiny.inputs("wan")))


@pytest.mark.parametrize(
    ("name", "config", "more"),
    [
        ("wan", {"image_dim": 4, "added_kv_proj_dim": 32}, "image"),
        ("wan", {}, "timestep by token"),
        ("hunyuan", {"image_condition_type": "token_replace"}, None),
        ("cogvideox", {"use_rotary_positional_embeddings": True}, "rotary"),
    ],
)
def test_variants(name, config, more):
    extra = {
        "image": {
            "encoder_hidden_states": torch.randn(2, 512, tiny.WIDTH),
            "encoder_hidden_states_image": torch.randn(2, 3, 4),
        },
        "timestep by token": {"timestep": 900.0 * (torch.arange(90) >= 30).expand(2, -1)},
        "rotary": {"image_rotary_emb": tuple(torch.randn(2, 90, 16))},
    }.get(more, {})
    check(name, sparse(name, **config)[0], tiny.build(name, **config), tiny.inputs(name) | extra)


def test_cogvideox_with_patches_in_time():
    config = {"patch_size_t": 2, "use_rotary_positional_embeddings": True}
    call, mask = tiny.inputs("cogvideox", (6, 5, 6)), tiny.mask_for("cogvideox")
    check(
        "cogvideox", sparse("cogvideox", **config)[0], tiny.build("cogvideox", **config), call, mask
    )


@pytest.mark.parametrize("size", [(5, 6), (2, 3)])
def test_flux_with_a_reference_image(size):
    call, reference = tiny.inputs("flux"), tiny.positions((1, *size)) + torch.tensor([1, 0, 0])
    call["img_ids"] = torch.cat([call["img_ids"], reference])
    call["hidden_states"] = torch.randn(2, len(call["img_ids"]), 4)
    mask = tiny.window_mask((1, 5, 6), TILE, WINDOW, TEXT, len(reference))
    check("flux", sparse("flux")[0], call=call, mask=mask)


@pytest.mark.parametrize("frames", [0, 2])
def test_ltx_with_coordinates_and_conditioning_frames(frames):
    ids = tiny.positions(CANVAS)
    ids = torch.cat([ids[90 - 30 * frames :], ids]) * torch.tensor([0.32, 32, 32])
    call = {k: v for k, v in tiny.inputs("ltx").items() if not isinstance(v, int) or v is False}
    call |= {"video_coords": ids.T.expand(2, -1, -1), "hidden_states": torch.randn(2, len(ids), 4)}
    mask = tiny.window_mask(CANVAS, TILE, WINDOW, 30 * frames)
    check("ltx", sparse("ltx")[0], call=call, mask=mask)


def test_flux_with_an_ip_adapter():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    (model, _), stock = sparse("flux"), tiny.build("flux")
    adapter = FluxIPAdapterAttnProcessor(32, tiny.WIDTH)
    for each in (model, stock):
        each.transformer_blocks[0].attn.set_processor(adapter)
    extra = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, tiny.WIDTH)]}}
    check("flux", model, stock, tiny.inputs("flux") | extra)


def test_autocast_positional_arguments_and_inference_mode():
    model, call = tiny.build("cogvideox"), tiny.inputs("cogvideox")
    with torch.inference_mode():
        sparsify(model, tile=TILE, window=WINDOW)
        expected = model(**call)[0]
    given = call["hidden_states"], call["encoder_hidden_states"], call["timestep"], None, None, None
    assert_same(model(*given)[0], expected)
    check("cogvideox", model)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(**call)[0].float(), expected, atol=0.1, rtol=0.1)


@pytest.mark.parametrize("op", ["sliding_tile", "block_sparse"])
def test_backend_and_permission_reach_the_op(op):
    def needs_permission(problem):
        return [] if problem.args.allow_8bit else ["needs `allow_8bit`"]

    model, call, log = tiny.build("wan"), tiny.inputs("wan"), []
    pattern = {"tile": TILE} | ({"top_k": 2} if op == "block_sparse" else {"window": WINDOW})
    with backend("narrow", kernel(op, log=log, check=needs_permission)), torch.no_grad():
        for options in ({}, {"allow_8bit": True, "backend": "reference"}):
            sparsify(model, **pattern, **options)
            model(**call)
        assert log == []
        handle = sparsify(model, **pattern, allow_8bit=True)
        model(**call)
        assert (len(log), handle.layers[1].backends) == (2, ("narrow",))
        with ad.use_backend("reference"):
            model(**call)
        assert handle.layers[1].backends == ("narrow", "reference")


def test_steps_follow_the_timestep():
    model = tiny.build("wan", num_layers=1)
    handle = sparsify(
        types.SimpleNamespace(transformer=model), tile=TILE, window=WINDOW, dense_steps=2
    )

    def dense_at(*timesteps):
        found = []
        for timestep in timesteps:
            before = handle.layers[0].dense_calls
            by_token = timestep * (torch.arange(90) >= 30).expand(2, -1)
            model(**tiny.inputs("wan") | {"timestep": by_token})
            found.append(handle.layers[0].dense_calls - before)
        return found

    assert dense_at(999, 999, 800, 800, 800, 600, 600) == [1, 1, 1, 1, 1, 0, 0]
    assert dense_at(999, 800, 600) == [1, 1, 0]
    handle.restart()
    assert dense_at(500, 400, 300) == [1, 1, 0]


def test_a_subclass_and_another_entry_in_the_table(monkeypatch):
    class Derived(diffusers.CogVideoXTransformer3DModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = tiny.build("cogvideox")
    model.__class__ = Derived
    sparsify(model, tile=TILE, window=WINDOW)
    check("cogvideox", model)

    entry = MODELS["WanTransformer3DModel"]._replace(
        attention=("vace_blocks.attn1", "blocks.attn1")
    )
    monkeypatch.setitem(MODELS, "WanVACETransformer3DModel", entry)
    config = tiny.build("wan").config
    stock = diffusers.WanVACETransformer3DModel.from_config(
        config, vace_layers=[0], vace_in_channels=4
    )
    sparsify(model := copy.deepcopy(stock), tile=TILE, window=WINDOW)
    call = tiny.inputs("wan")
    check("wan", model, stock, call | {"control_hidden_states": call["hidden_states"].flip(0)})
