from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch import split_k as traceable_split_k

transformers = pytest.importorskip("transformers")

LAYERS = 2
SIZES = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
MASKS = {
    "unpadded": [[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]],
    "left": [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]],
    "holes": [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]],
}


@pytest.fixture(autouse=True)
def split_k(monkeypatch):
    """Registers the integration, and counts the calls of our op."""
    from attn_dispatch.compat.transformers import register

    register()
    monkeypatch.setattr(ad, "split_k", mock.Mock(wraps=ad.split_k))
    return ad.split_k


def random_model(family="Llama", **options):
    config = getattr(transformers, f"{family}Config")(**SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="attn_dispatch"
    ).eval()


def compare(model, run):
    ours = run()
    model.set_attn_implementation("sdpa")
    assert_close(ours, run(), atol=2e-4, rtol=1e-4)


def generation(model, mask, steps=5, **options):
    mask = torch.tensor(MASKS[mask], device=model.device)
    tokens = torch.randint_like(mask, 1, 100)
    options |= {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": steps}
    return lambda: model.generate(tokens, attention_mask=mask, **options).logits


def prefilled(model, mask, cache=None):
    cache = transformers.DynamicCache() if cache is None else cache
    model(torch.arange(1, 13).view(2, 6), attention_mask=mask, past_key_values=cache)
    return cache


def test_a_real_model_generates_the_same_tokens(split_k):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="attn_dispatch"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompts = ["The capital of France is", "Here is a list of all the planets, from the Sun out:"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    assert not batch.attention_mask[0, 0]
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}

    ours = model.generate(**batch, **options)
    assert split_k.call_count == 11 * model.config.num_hidden_layers
    q, k, _ = split_k.call_args.args
    assert (q.shape[1], k.shape[1]) == (9, 3)
    model.set_attn_implementation("sdpa")
    assert torch.equal(ours, model.generate(**batch, **options))
    assert split_k.call_count == 11 * model.config.num_hidden_layers
    assert "Paris" in tokenizer.decode(ours[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", MASKS)
def test_generation(mask, cache, device, split_k):
    model = random_model().to(device)
    compare(model, generation(model, mask, cache_implementation=cache, disable_compile=True))
    decoding = [call for call in split_k.call_args_list if call.args[0].shape[2] == 1]
    assert len(decoding) == 4 * LAYERS
    assert {call.kwargs["bias"] is not None for call in decoding} == {mask == "holes"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sliding_windows(cache, split_k):
    model = random_model("Mistral", sliding_window=4)
    compare(model, generation(model, "left", cache_implementation=cache))
    assert split_k.call_count >= 4 * LAYERS


def test_beam_search(split_k):
    model = random_model()
    compare(model, generation(model, "left", num_beams=3))
    assert split_k.call_count == 4 * LAYERS


@pytest.mark.parametrize(("queries", "calls"), [(3, LAYERS), (32, LAYERS), (33, 0)])
@torch.no_grad()
def test_several_new_tokens_at_once(queries, calls, split_k):
    model, tokens = random_model(), torch.randint(1, 100, (2, queries))
    mask = torch.nn.functional.pad(torch.tensor(MASKS["left"]), (0, queries), value=1)
    compare(
        model, lambda: model(tokens, mask, past_key_values=prefilled(model, mask[:, :6])).logits
    )
    assert split_k.call_count == calls


@torch.inference_mode()
def test_a_mask_edited_in_place_is_obeyed(split_k):
    model, tokens = random_model(), torch.tensor([[3], [4]])
    padding = torch.nn.functional.pad(torch.tensor(MASKS["left"]), (0, 1), value=1)

    def run():
        cache = prefilled(model, padding[:, :6])
        embeddings = model.get_input_embeddings()(tokens)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, padding, cache
        )
        mask[0, :, :, 2] = False
        return model(tokens, mask, past_key_values=cache).logits

    compare(model, run)
    assert split_k.call_count == 0


def test_training_stays_on_sdpa(split_k):
    model = random_model()
    weight = model.model.layers[0].self_attn.v_proj.weight
    compare(model, lambda: torch.autograd.grad(model(torch.tensor([[5]])).logits.sum(), weight))
    assert split_k.call_count == 0


def test_position_biases_stay_on_sdpa():
    logits = []
    for name in ("attn_dispatch", "eager"):
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0
        )
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=name)
        logits.append(generation(model.eval(), "left")())
    assert_close(*logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("mask_is_traced", [False, True])
@torch.no_grad()
def test_a_compiled_step_runs_our_op(mask_is_traced, monkeypatch):
    monkeypatch.setattr(ad, "split_k", traceable_split_k)
    model, graphs = random_model(num_hidden_layers=1), []
    padding = None if mask_is_traced else torch.tensor([[1] * 8, [0] * 4 + [1] * 4])
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)

    def run(step):
        cache = transformers.StaticCache(model.config, max_cache_len=10)
        prefilled(model, None if mask_is_traced else padding[:, :6], cache)
        for tokens in torch.tensor([[[3], [4]], [[5], [6]]]):
            mask = None
            if not mask_is_traced:
                embeddings = model.get_input_embeddings()(tokens)
                create = transformers.masking_utils.create_causal_mask
                mask = create(model.config, embeddings, padding, cache)
            yield step(tokens, mask, past_key_values=cache).logits

    ours = list(run(step))
    assert len(graphs) == 1
    assert "attn_dispatch.forward" in graphs[0]
    model.set_attn_implementation("sdpa")
    assert_close(ours, list(run(model)), atol=2e-4, rtol=1e-4)


@pytest.mark.gpu
def test_generate_replays_our_op_in_its_cuda_graph(monkeypatch):
    monkeypatch.setattr(ad, "split_k", traceable_split_k)
    torch.compiler.reset()
    model = random_model(num_hidden_layers=1).cuda()
    graphs, inductor = [], torch._dynamo.lookup_backend("inductor")

    def recording(graph, inputs, mode):
        graphs.append(graph.code)
        return inductor(graph, inputs, config_patches=torch._inductor.list_mode_options(mode))

    config = transformers.CompileConfig(fullgraph=True, backend=recording)
    torch.manual_seed(1)
    ours = generation(model, "left", 8, cache_implementation="static", compile_config=config)()
    assert any("attn_dispatch.forward" in graph for graph in graphs)
    model.set_attn_implementation("sdpa")
    torch.manual_seed(1)
    assert_close(ours, generation(model, "left", steps=8)(), atol=2e-4, rtol=1e-4)


def test_refuses_a_model_without_sdpa():
    with pytest.raises(ad.InvalidInputError, match="BloomModel does not support SDPA"):
        random_model("Bloom")(torch.tensor([[1, 2]]))


@torch.no_grad()
def test_a_plain_prefill_needs_no_mask():
    config = random_model().config
    create = transformers.masking_utils.create_causal_mask
    assert create(config, torch.zeros(2, 6, 128), None, None) is None


@pytest.mark.parametrize("option", [{"indices": torch.zeros(2)}, {"block_indices": torch.zeros(2)}])
def test_refuses_options_that_sdpa_would_drop(option):
    attention = transformers.AttentionInterface()["attn_dispatch"]
    with pytest.raises(ad.InvalidInputError, match=f"uses `{next(iter(option))}`"):
        attention(torch.nn.Module(), *torch.zeros(3, 1, 2, 1, 8), None, **option)
