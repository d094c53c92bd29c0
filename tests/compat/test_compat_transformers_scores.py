"""Models with a soft cap, sinks, a sliding window or narrow values, against eager attention."""

import dataclasses
import itertools
import logging
from functools import wraps
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch as ad
from attn_dispatch import split_k as traceable_split_k

transformers = pytest.importorskip("transformers")

from tiny_models import LAYERS, VOCABULARY, build, tiny_config  # noqa: E402

from attn_dispatch.compat import _transformers_layer, _transformers_masks  # noqa: E402
from attn_dispatch.compat.transformers import register  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated and will be removed:FutureWarning")

WINDOW, LONG = 6, 40
SLIDING = {"sliding_window": WINDOW}
FAMILIES = {
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2},
    "gemma3_text": SLIDING | {"query_pre_attn_scalar": 2},
    # Without a kernel for them, grouped experts do not trace on a CPU.
    "gpt_oss": SLIDING | {"experts_implementation": "batched_mm", "num_experts_per_tok": 4},
    "mistral": SLIDING,
    "deepseek_v3": {"first_k_dense_replace": LAYERS},
}
BEYOND_SDPA = ["gemma2", "gpt_oss"]


@pytest.fixture(autouse=True)
def split_k(monkeypatch):
    register()
    torch.compiler.reset()
    monkeypatch.setattr(_transformers_masks, "_QUERIES_PER_BLOCK", 16)
    monkeypatch.setattr(_transformers_layer, "_logged", set())
    monkeypatch.setattr(ad, "split_k", mock.Mock(wraps=ad.split_k))
    return ad.split_k


def pair(family, device="cpu", auto=transformers.AutoModelForCausalLM, **options):
    config = tiny_config(family, **FAMILIES.get(family, {}) | options)
    models = [build(auto, config, name).to(device) for name in ("attn_dispatch", "eager")]
    for model in models:
        model.generation_config.eos_token_id = None
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.data.copy_(torch.linspace(-1, 3, len(weight)))
    return models


def batch(length, padding="left", device="cpu"):
    tokens = torch.randint(3, VOCABULARY - 1, (2, length), device=device)
    mask = torch.ones_like(tokens)
    hidden = {"none": slice(0), "left": slice(3), "right": slice(-3, None), "holes": slice(1, 3)}
    mask[1, hidden[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def agree(models, run):
    ours, eager = map(run, models)
    assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def generation(inputs, steps=5, **options):
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    return lambda model: model.generate(**inputs, max_new_tokens=steps, **options).logits


def training(inputs, real=..., call=lambda model: model):
    def run(model):
        logits = call(model)(**inputs, use_cache=False).logits[real]
        logits.sin().mean().mul(100).backward()
        return logits, {name: weight.grad for name, weight in model.named_parameters()}

    return run


def queries_seen(split_k):
    return [call.args[0].shape[2] for call in split_k.call_args_list]


@pytest.mark.parametrize(
    ("family", "option"), [("gemma2", "softcap"), ("gpt_oss", "sinks"), ("gpt_oss", "window")]
)
@torch.no_grad()
def test_these_weights_make_each_option_matter(family, option, split_k):
    split_k.side_effect = lambda *args, **given: traceable_split_k(*args, **given | {option: None})
    inputs = batch(9, "none")
    ours, eager = (model(**inputs).logits for model in pair(family))
    assert (ours - eager).abs().max() > 0.05


@pytest.mark.parametrize(("prompt", "padding"), [(4, "left"), (9, "none"), (LONG, "holes")])
@pytest.mark.parametrize("cache", ["dynamic", "static", "unbounded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_past_the_window(family, cache, prompt, padding, device, split_k):
    inputs = batch(prompt, padding, device)

    def run(model):
        options = {"cache_implementation": cache}
        if cache == "unbounded":
            options = {"past_key_values": transformers.DynamicCache()}
        return generation(inputs, disable_compile=True, **options)(model)

    agree(pair(family, device), run)
    assert queries_seen(split_k).count(1) == 4 * LAYERS
    if padding != "holes":
        assert all(call.kwargs["bias"] is None for call in split_k.call_args_list)


@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
@pytest.mark.parametrize("family", ["mistral", *BEYOND_SDPA])
def test_draft_tokens_under_a_sliding_window(family, drafts, split_k):
    models, tokens = pair(family), torch.arange(3, VOCABULARY - 1).repeat(2)[None]
    options = {"prompt_lookup_num_tokens": 4}
    if drafts == "assistant":
        assistant = pair("llama")[1]
        assistant.generation_config.assistant_confidence_threshold = 0
        options = {"assistant_model": assistant}
    run = generation({"input_ids": tokens}, 6, **options)
    agree(models, lambda model: torch.stack(run(model)))
    drafted = [call for call in split_k.call_args_list if 1 < call.args[0].shape[2] < 32]
    assert any(call.kwargs["window"] == WINDOW for call in drafted)


@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_prompt_in_pieces(family, cache, split_k):
    inputs, ends = batch(2 * LONG), [0, 4, 5, 9, 12, 12 + LONG, 2 * LONG]

    def run(model):
        size = {"max_cache_len": 2 * LONG + 3} if cache is transformers.StaticCache else {}
        past = cache(config=model.config, **size)
        logits = [
            model(inputs["input_ids"][:, a:b], inputs["attention_mask"][:, :b], None, past).logits
            for a, b in itertools.pairwise(ends)
        ]
        return torch.cat(logits, 1)[inputs["attention_mask"].bool()]

    agree(pair(family), run)
    assert queries_seen(split_k).count(3) == LAYERS


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", BEYOND_SDPA)
def test_training(family, padding, device, split_k):
    inputs = batch(LONG, padding, device)
    agree(pair(family, device), training(inputs, inputs["attention_mask"].bool()))
    assert queries_seen(split_k) == [LONG] * LAYERS


def packed():
    places = torch.cat([torch.arange(length) for length in (19, 3, LONG - 22)])
    return {"input_ids": batch(LONG)["input_ids"], "position_ids": places.expand(2, -1)}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("family", BEYOND_SDPA)
def test_packed_sequences_skip_each_other_s_keys(family, checkpointed, split_k):
    models, inputs = pair(family), packed()
    if checkpointed:
        models[0].train().gradient_checkpointing_enable()
    with torch.no_grad():
        last = models[1](**inputs, use_cache=False).logits[:, 22:]
        if not torch.allclose(last, models[1](inputs["input_ids"][:, 22:]).logits, atol=1e-4):
            pytest.skip(f"this Transformers does not pack sequences for {family}")
    agree(models, training(inputs))
    assert max(call.args[1].shape[2] for call in split_k.call_args_list) < LONG


@pytest.mark.parametrize("length", [5, LONG])
@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("family", BEYOND_SDPA)
def test_a_mask_of_the_user_s(family, boolean, length, device):
    models, tokens = pair(family, device), batch(length, device=device)["input_ids"]
    seen = (torch.rand(2, 1, length, length) < 0.5) | torch.eye(length, dtype=torch.bool)
    seen[:, :, 0] = seen[..., 0] = False  # Padding, whose own row sees nothing.
    seen, real = seen.to(device), (slice(None), slice(1, None))
    added = torch.where(seen, 0, torch.finfo(torch.float32).min)
    masks = dict(zip(models, [seen if boolean else added, added], strict=True))
    agree(models, lambda m: training({"input_ids": tokens, "attention_mask": masks[m]}, real)(m))


@pytest.mark.parametrize("length", [5, LONG])
@pytest.mark.parametrize("kind", ["chunked", "overlay", "bidirectional", "both ways sliding"])
def test_other_masks_that_transformers_builds(kind, length):
    utils, inputs = transformers.masking_utils, batch(length, "right")
    create, options = {
        "chunked": (utils.create_chunked_causal_mask, {}),
        "overlay": (
            utils.create_sliding_window_causal_mask,
            {"or_mask_function": lambda row, head, query, key: key % 7 == 2},
        ),
        "bidirectional": (utils.create_bidirectional_mask, {}),
        "both ways sliding": (utils.create_bidirectional_sliding_window_mask, {}),
    }[kind]

    def run(model):
        model.config.attention_chunk_size = WINDOW
        padding = inputs["attention_mask"]
        mask = create(model.config, torch.zeros(2, length, 1), padding, None, **options)
        by_layer = dict.fromkeys(model.config.layer_types, mask)
        return training(inputs | {"attention_mask": by_layer}, padding.bool())(model)

    agree(pair("gemma2"), run)


def test_a_capped_decoder_under_a_prefix_that_looks_both_ways(split_k):
    text = tiny_config("gemma2", **FAMILIES["gemma2"])
    models = pair("paligemma", auto=transformers.AutoModelForImageTextToText, text_config=text)
    inputs = batch(LONG)
    inputs["token_type_ids"] = (torch.arange(LONG) > 25).long().expand(2, -1)
    agree(models, generation(inputs))
    assert queries_seen(split_k).count(1) == 4 * LAYERS


@pytest.mark.parametrize("kind", ["causal", "bidirectional"])
def test_no_place_is_taken_from_a_boolean_maximum(kind):
    """Some releases of Inductor get it wrong on a GPU, and keys would be dropped."""
    function = getattr(transformers.masking_utils, f"{kind}_mask_function")
    request = {"batch_size": 2, "q_length": 1, "kv_length": 9, "q_offset": 8}

    def starts(padding):
        asked = request | {"mask_function": function, "attention_mask": padding}
        return _transformers_masks.pattern_of(asked).starts

    padding = batch(9)["attention_mask"].bool()
    traced = make_fx(starts, tracing_mode="fake")(padding)
    assert traced(padding).tolist() == [0, 3]
    maxima = [node for node in traced.graph.nodes if "max" in str(node.target)]
    assert all(node.args[0].meta["val"].dtype != torch.bool for node in maxima)


def test_a_description_holds_no_configuration_for_fsdp_to_rebuild_in_each_layer():
    config = tiny_config("gemma2", attn_implementation="attn_dispatch")
    mask = transformers.masking_utils.create_causal_mask(config, torch.zeros(2, 5, 1), None, None)
    assert not any(map(dataclasses.is_dataclass, tree_leaves(vars(mask))))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", BEYOND_SDPA)
def test_beam_search_past_the_window(family, cache):
    options = {"num_beams": 2, "cache_implementation": cache, "disable_compile": True}
    agree(pair(family), generation(batch(5), 4, **options))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [t.numel() for t in tree_leaves(result) if torch.is_tensor(t)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("padding", ["none", "right", "packed"])
@pytest.mark.parametrize("family", BEYOND_SDPA)
def test_no_mask_is_built_or_kept_whole(family, padding):
    """The op itself is opaque to the mode, and has its own tests of memory."""
    length, kept = 512, []
    model = pair(family, experts_implementation="eager")[0].model
    inputs = {name: t[1:] for name, t in batch(length, padding.replace("packed", "none")).items()}
    if padding == "packed":
        inputs = {
            "input_ids": inputs["input_ids"],
            "position_ids": torch.arange(length)[None] % 500,
        }

    def keep(tensor):
        kept.append(
            tensor.numel() if tensor.ndim == 4 and tensor.shape[1] == 1 < tensor.shape[2] else 0
        )
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        model(**inputs, use_cache=False)
    assert 0 < largest.elements <= length**2 // 4
    assert sum(kept) <= length**2 // 4


@pytest.mark.parametrize(
    ("family", "cache"),
    [*((family, "static") for family in FAMILIES), ("gpt_oss", "dynamic"), ("mistral", "dynamic")],
)
def test_compiled_decoding(family, cache, monkeypatch):
    """`generate` builds a static cache's masks itself. The others are traced, with padding."""
    monkeypatch.setattr(ad, "split_k", traceable_split_k)
    models, inputs, graphs = pair(family), batch(9), []
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    forward = models[0].forward
    step = torch.compile(forward, fullgraph=True, backend=backend)
    models[0].forward = wraps(forward)(
        lambda **given: (step if given["input_ids"].shape[1] == 1 else forward)(**given)
    )
    agree(models, generation(inputs, 4, cache_implementation=cache))
    assert 0 < len(graphs) <= 2
    assert all(graph.count("torch.ops.attn_dispatch.forward") == LAYERS for graph in graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_captured_step_follows_the_cache_and_its_padding(family):
    (ours, eager), inputs = pair(family, "cuda"), batch(9, device="cuda")
    tokens, padding = inputs["input_ids"], inputs["attention_mask"]
    # A full sliding layer rolls on the host's count, which no graph can follow.
    layers = [transformers.StaticLayer(max_cache_len=9) for _ in range(LAYERS)]
    cache, graph = transformers.Cache(layers=layers), torch.cuda.CUDAGraph()
    ours(tokens[:, :5], padding[:, :5], None, cache)
    token = tokens[:, 5:6].clone()
    ours(token, padding, None, cache)
    with torch.cuda.graph(graph):
        logits = ours(token, padding, None, cache).logits
    expected = eager(**inputs).logits
    for place in range(6, 9):
        token.copy_(tokens[:, place, None])
        graph.replay()
        assert_close(logits[:, 0], expected[:, place], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "inputs"), [("gemma2", "padded"), ("gpt_oss", "packed")])
def test_compiled_training(family, inputs, monkeypatch, compiled):
    monkeypatch.setattr(ad, "split_k", traceable_split_k)
    models, given = pair(family), batch(LONG, "right") if inputs == "padded" else packed()
    call = lambda model: compiled(model) if model is models[0] else model  # noqa: E731
    agree(models, training(given, (slice(None), slice(-3)), call))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [3, 5, 8])
def test_no_mask_means_what_it_does_to_sdpa(keys, causal):
    q, (k, v) = torch.randn(1, 2, 5, 8), torch.randn(2, 1, 2, keys, 8)
    attention = transformers.AttentionInterface()["attn_dispatch"]
    out, _ = attention(torch.nn.Module(), q, k, v, None, softcap=1e6, is_causal=causal)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    assert_close(out, expected.transpose(1, 2))


def test_a_model_whose_cap_is_off_trains_on_sdpa(split_k):
    inputs = batch(LONG)
    models = pair("gemma2", attn_logit_softcapping=None)
    agree(models, training(inputs, inputs["attention_mask"].bool()))
    assert not split_k.called


@pytest.mark.parametrize(("family", "change"), [("gemma2", "a soft cap"), ("gpt_oss", "sinks")])
def test_refuses_dropout_that_neither_can_apply(family, change):
    with pytest.raises(ad.InvalidInputError, match=f"has dropout beside {change}"):
        pair(family, attention_dropout=0.1)[0].train()(**batch(4))


@pytest.mark.parametrize("traced", [False, True])
def test_the_log_says_what_goes_to_sdpa_once(traced, caplog, compiled):
    model = pair("mistral")[0]
    with caplog.at_level(logging.DEBUG, "attn_dispatch"):
        (compiled(model) if traced else model)(**batch(4), use_cache=False)
        generation(batch(4))(model)
    assert [line for line in caplog.messages if "SDPA" in line] == [
        "MistralAttention runs on SDPA and not on split_k: it has gradients",
        "MistralAttention runs on SDPA and not on split_k: it has no cache, or over 32 new tokens",
    ]


def generate_batch(model, prompt):
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch([prompt], config, batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize(("family", "other"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_generate_batch_goes_elsewhere_and_says_so(family, other, caplog):
    model, prompt = pair(family, sliding_window=64)[0], [5, 6, 7, 8]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
    with caplog.at_level(logging.DEBUG, "attn_dispatch"):
        assert generate_batch(model, prompt) == expected[:, 4:].tolist()
    assert f'{other}" and not on split_k' in caplog.text
    assert model.config._attn_implementation == "attn_dispatch"


def test_generate_batch_does_not_drop_a_cap():
    model = pair("gemma2")[0]
    with pytest.raises(ad.InvalidInputError, match="would drop the soft cap"):
        generate_batch(model, [5, 6, 7])
    assert model.config._attn_implementation == "attn_dispatch"
