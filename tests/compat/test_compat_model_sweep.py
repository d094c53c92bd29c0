"""Every Transformers model is either refused with a reason, or agrees with eager attention."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad

transformers = pytest.importorskip("transformers")

from tiny_models import build, forward, generate, tiny_config  # noqa: E402
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # noqa: E402

OURS = "attn_dispatch"
CAUSAL, SEQ2SEQ, BASE = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel"
VISION, SPEECH = "AutoModelForImageTextToText", "AutoModelForSpeechSeq2Seq"
FAMILIES = {
    CAUSAL: "llama mistral qwen2 qwen3_moe phi3 gemma3_text gemma4_text gpt2 gpt_neox gpt_bigcode "
    "opt cohere2 deepseek_v3 doge lfm2 mamba bert gemma2 vaultgemma gpt_oss granite_swa "
    "mimo_v2_flash",
    SEQ2SEQ: "t5 umt5 bart marian m2m_100 t5gemma t5gemma2",
    VISION: "llava paligemma gemma3 qwen2_vl mllama",
    SPEECH: "whisper moonshine",
    BASE: "bert modernbert deberta-v2 vit clip siglip aimv2 wav2vec2 openai_privacy_filter",
}
AGREEING = [(auto, family) for auto, families in FAMILIES.items() for family in families.split()]
COMPILED = [(CAUSAL, "llama"), (CAUSAL, "gemma4_text"), (SEQ2SEQ, "bart"), (VISION, "paligemma")]
NO_SDPA, OWN_LAYERS = "does not support SDPA", "does not choose its attention"
REFUSED = [
    (CAUSAL, "bloom", NO_SDPA),
    (CAUSAL, "trocr", NO_SDPA),
    (CAUSAL, "mpt", NO_SDPA),
    (CAUSAL, "xglm", NO_SDPA),
    (CAUSAL, "git", NO_SDPA),
    (CAUSAL, "deepseek_v4", NO_SDPA),
    (CAUSAL, "deepseek_v32", "uses `indices`"),
    (SEQ2SEQ, "led", NO_SDPA),
    (SEQ2SEQ, "mvp", NO_SDPA),
    (SEQ2SEQ, "pegasus_x", NO_SDPA),
    (BASE, "roformer", NO_SDPA),
]


@pytest.fixture(autouse=True)
def registered():
    from attn_dispatch.compat.transformers import register

    register()
    torch.compiler.reset()
    with torch.no_grad():
        yield


def config_of(family, **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    return tiny_config(family, **options)


def pair(auto, config, attention=OURS):
    return [build(getattr(transformers, auto), config, name) for name in (attention, "eager")]


def assert_agree(models, run, *args, **options):
    ours, eager = (run(model, *args, **options) for model in models)
    assert_close(ours, eager, atol=2e-4 * float(eager.abs().max()), rtol=0)


def assert_always_agree(models, caches=("dynamic", "static")):
    for padded in (False, True):
        assert_agree(models, forward, padded)
        for cache in caches if models[0].can_generate() else ():
            options = {"cache_implementation": cache} if cache == "static" else {}
            assert_agree(models, generate, padded, disable_compile=True, **options)


def compiled_forward(model, padded, **options):
    ours = model.config._attn_implementation == OURS
    call = torch.compile(model, backend="eager", fullgraph=True) if ours else model
    return forward(model, padded, call, **options)


@pytest.mark.parametrize(("auto", "family"), AGREEING)
def test_agrees_with_eager(auto, family):
    assert_always_agree(pair(auto, config_of(family)))


@pytest.mark.parametrize(("auto", "family"), COMPILED)
def test_agrees_with_eager_when_compiled(auto, family):
    assert_agree(pair(auto, config_of(family)), compiled_forward, True, use_cache=False)


@pytest.mark.parametrize(("auto", "family", "reason"), REFUSED)
def test_is_refused(auto, family, reason):
    with pytest.raises(ad.InvalidInputError, match=reason):
        forward(build(getattr(transformers, auto), config_of(family), OURS), True)


@pytest.mark.parametrize(
    "family", ["markuplm", "flava", "groupvit", "sam_vision_model", "data2vec-vision"]
)
def test_an_encoder_that_cannot_take_our_attention_runs_eager_and_says_so(family, caplog):
    assert_always_agree(pair(BASE, config_of(family)))
    assert 'gets "eager" instead of "attn_dispatch"' in caplog.text


def test_such_an_encoder_leaves_the_decoder_beside_it_to_us(monkeypatch):
    audio = config_of("gemma4_audio")
    models = pair(VISION, config_of("gemma4", audio_config=audio))
    sound = torch.randn(1, 40, audio.subsampling_conv_channels[0])
    heard = torch.arange(40)[None] < 30
    assert_agree(models, lambda model: model.model.audio_tower(sound, heard).last_hidden_state)
    monkeypatch.setattr(ad, "split_k", mock.Mock(wraps=ad.split_k))
    assert_always_agree(models, caches=["dynamic"])
    assert ad.split_k.called


@pytest.mark.parametrize("family", ["falcon", "gptj"])
def test_is_refused_until_transformers_gives_it_the_interface(family):
    config = config_of(family)
    module = sys.modules[transformers.MODEL_MAPPING[type(config)].__module__]
    if any(name.endswith("_ATTENTION_CLASSES") for name in vars(module)):
        with pytest.raises(ad.InvalidInputError, match=f"{NO_SDPA}|{OWN_LAYERS}"):
            pair(CAUSAL, config)
    else:
        assert_always_agree(pair(CAUSAL, config))


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_a_model_that_drops_queries_unless_the_name_is_sdpa(family, monkeypatch):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    models = pair(CAUSAL, config_of(family, num_kv_shared_layers=2, sliding_window=64, **layers))
    assert_agree(models, forward, False, logits_to_keep=4)
    assert_agree(models, compiled_forward, False, logits_to_keep=4)
    monkeypatch.setattr(ad, "split_k", mock.Mock(wraps=ad.split_k))
    assert_always_agree(models)
    assert any(call.kwargs["kv_starts"] is not None for call in ad.split_k.call_args_list)


class OwnConfig(transformers.PreTrainedConfig):
    pass


class OwnModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = OwnConfig
    _supports_attention_backend = True

    def forward(self, q, k, v):
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        return attend(self, q, k, v, None)[0]


def test_a_model_from_elsewhere_need_only_declare_that_it_takes_any_attention():
    q, (k, v) = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    assert_close(OwnModel(OwnConfig(attn_implementation=OURS))(q, k, v), expected)


def loaded(model, attention, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, attn_implementation=attention)


def rebuilt(model, attention, folder):
    config = copy.deepcopy(model.config)
    config._attn_implementation = attention
    other = type(model)(config)
    other.load_state_dict(model.state_dict())
    return other.eval()


def switched(model, attention, folder):
    other = copy.deepcopy(model)
    other.set_attn_implementation(attention)
    return other


def overwritten(model, attention, folder):
    other = copy.deepcopy(model)
    other.config._attn_implementation = attention
    return other


def image_to_text(decoder):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        config_of("vit"), config_of(decoder)
    )
    return build(getattr(transformers, VISION), config, "eager")


@pytest.mark.parametrize("attention", [OURS, {"decoder": OURS, "encoder": "eager"}], ids=str)
@pytest.mark.parametrize("choose", [loaded, rebuilt, switched, overwritten])
def test_every_way_to_choose_the_attention_of_a_composite(choose, attention, tmp_path):
    eager = image_to_text("bert")
    ours = choose(eager, attention, tmp_path)
    assert ours.decoder.config._attn_implementation == OURS
    assert_always_agree([ours, eager], caches=["dynamic"])

    eager = image_to_text("trocr")
    if choose is switched:  # Transformers leaves such a part as it is, with a warning.
        assert_agree([choose(eager, attention, tmp_path), eager], forward, False)
    else:
        with pytest.raises(ad.InvalidInputError, match=f"TrOCR\\w+ {NO_SDPA}"):
            forward(choose(eager, attention, tmp_path), False)


def test_a_model_that_never_looks_at_the_name_may_have_it():
    models = pair(BASE, config_of("encodec"))
    assert_agree(models, lambda model: model(torch.ones(1, 1, 640)).audio_values)


def test_an_unfit_part_can_be_left_out(tmp_path):
    eager = image_to_text("trocr")
    ours = loaded(eager, {"encoder": OURS, "decoder": "eager"}, tmp_path)
    assert ours.encoder.config._attn_implementation == OURS
    assert_agree([ours, eager], forward, False)


@pytest.mark.parametrize("family", ["bloom", "trocr"])
def test_compiled_code_refuses_too(family):
    model = overwritten(
        build(getattr(transformers, CAUSAL), config_of(family), "eager"), OURS, None
    )
    with pytest.raises(ad.InvalidInputError, match=NO_SDPA):
        forward(model, True, torch.compile(model, backend="eager"))
