"""Builds a tiny copy of any Transformers model, and runs it the ways that reach attention."""

import copy
import inspect

import torch
import transformers

WIDTH, HEADS, LAYERS, VOCABULARY = 32, 4, 2, 128
_SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim dim embedding_size word_embed_proj_dim emb_dim "
    "projection_dim cross_attention_hidden_size out_hidden_size encoder_hidden_size "
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mlp_dim "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size lru_width image_size",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers "
    "num_experts_per_tok num_experts_per_token moe_topk moe_k",
    WIDTH // HEADS: "head_dim d_kv global_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim "
    "v_head_dim kv_lora_rank q_lora_rank rotary_dim hidden_size_per_layer_input patch_size "
    "mamba_d_state mamba_chunk_size mamba_n_heads mamba_d_head",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configurations leave these unset, and their models cannot run so.
_REQUIRED = ("head_dim", "num_experts_per_tok", "n_routed_experts", "num_experts")


def _has_mrope(config):
    family = ("qwen2_vl", "qwen2_5_", "glm4v", "glm_ocr", "paddleocr")
    return config.model_type.startswith(family) and "vision" not in config.model_type


def _small_options(config):
    options = {}
    fields = config.to_dict()
    for name, value in fields.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            options[name] = type(part)(**_small_options(part))
        elif name in SIZES and (type(value) is int or (value is None and name in _REQUIRED)):
            options[name] = SIZES[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            options[name] = value if value < 3 else 0 if "pad" in name else VOCABULARY - 1
        elif name == "num_key_value_heads":
            grouped = value is not None and value != fields.get("num_attention_heads")
            options[name] = HEADS // 2 if grouped else HEADS
        elif name == "rope_parameters" and "rope_theta" in (value or ()) and _has_mrope(config):
            options[name] = value | {"mrope_section": [2, 1, 1]}
        elif name in ("layer_types", "mlp_layer_types") and value:
            options[name] = (sorted(set(value), reverse=True) * LAYERS)[:LAYERS]
    return options


def tiny_config(family, **options):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_small_options(kind()) | options)


def build(auto_class, config, attention):
    """The same weights for any `attention`, and large enough for a wrong mask to show."""
    torch.manual_seed(0)
    model = auto_class.from_config(copy.deepcopy(config), attn_implementation=attention)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
    return model.float().eval()


def _inputs(model, padded):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, VOCABULARY - 1, (2, 7), generator=generator)
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, slice(3) if model.can_generate() else slice(4, None)] = 0
    config = getattr(model.config, "encoder", model.config)
    if model.main_input_name == "pixel_values":
        shape = (2, getattr(config, "num_channels", 3), WIDTH, WIDTH)
        inputs = {"pixel_values": torch.randn(shape, generator=generator)}
    elif model.main_input_name == "input_features":
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": torch.randn(shape, generator=generator)}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(2, 2000, generator=generator)}
    else:
        inputs = {"input_ids": tokens, "attention_mask": mask}
    parameters = inspect.signature(model.forward).parameters
    if {"input_ids", "pixel_values"} <= parameters.keys() and not model.can_generate():
        pixels = torch.randn(2, 3, WIDTH, WIDTH, generator=generator)
        inputs = {"input_ids": tokens, "attention_mask": mask, "pixel_values": pixels}
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = tokens[:, :5]
    return inputs


def forward(model, padded, call=None, **options):
    """The first output, less the padding's, which no two attentions agree on."""
    inputs = _inputs(model, padded)
    torch.manual_seed(0)
    outputs = (model if call is None else call)(**inputs, **options)
    out = next(o for o in outputs.values() if torch.is_tensor(o) and o.is_floating_point())
    mask = inputs.get("attention_mask")
    return out[mask.bool()] if mask is not None and out.shape[:2] == mask.shape else out


def generate(model, padded, **options):
    """The logits of a prefill and of two steps against the cache."""
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    inputs = _inputs(model, padded)
    if "decoder_input_ids" in inputs:
        options["decoder_start_token_id"] = 2
        del inputs["decoder_input_ids"]
    torch.manual_seed(0)
    result = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(result.logits)
