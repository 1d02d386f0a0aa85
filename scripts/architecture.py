"""The config and the tensors of a checkpoint of a given size, for some of the families."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
}
GROUP_SIZE = 64
_SCHEME = {"group_size": GROUP_SIZE, "bits": 4, "mode": "affine"}
# `mlx_lm.convert` writes its scheme under both keys.
FOUR_BIT: Config = {"quantization": _SCHEME, "quantization_config": _SCHEME}


def make_config(family: str, **fields: Any) -> Config:
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    } | fields


def attention(config: Config) -> Shapes:
    hidden, head, family = config["hidden_size"], config["head_dim"], config["model_type"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "self_attn.q_proj", (2 * queries if family == "qwen3_5_text" else queries, hidden)
    yield "self_attn.k_proj", (keys, hidden)
    yield "self_attn.v_proj", (keys, hidden)
    yield "self_attn.o_proj", (hidden, queries)
    if family.startswith("qwen3"):
        yield "self_attn.q_norm", (head,)
        yield "self_attn.k_norm", (head,)


def latent_attention(config: Config) -> Shapes:
    hidden, heads, values = (
        config[it] for it in ("hidden_size", "num_attention_heads", "v_head_dim")
    )
    rank, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    plain, turning = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield "self_attn.q_a_proj", (query_rank, hidden)
    yield "self_attn.q_a_layernorm", (query_rank,)
    yield "self_attn.q_b_proj", (heads * (plain + turning), query_rank)
    yield "self_attn.kv_a_proj_with_mqa", (rank + turning, hidden)
    yield "self_attn.kv_a_layernorm", (rank,)
    yield "self_attn.kv_b_proj", (heads * (plain + values), rank)
    yield "self_attn.o_proj", (hidden, heads * values)


def linear_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    yield "linear_attn.in_proj_qkv", (channels, hidden)
    yield "linear_attn.in_proj_z", (values, hidden)
    yield "linear_attn.in_proj_b", (heads, hidden)
    yield "linear_attn.in_proj_a", (heads, hidden)
    yield "linear_attn.conv1d", (channels, 1, config["linear_conv_kernel_dim"])
    yield "linear_attn.norm", (config["linear_value_head_dim"],)
    yield "linear_attn.out_proj", (hidden, values)


def mixer(config: Config, layer: int) -> Shapes:
    if "kv_lora_rank" in config:
        return latent_attention(config)
    is_linear = (layer + 1) % config.get("full_attention_interval", 1)
    return linear_attention(config) if is_linear else attention(config)


def gated(module: str, hidden: int, inner: int) -> Shapes:
    yield f"{module}.gate_proj", (inner, hidden)
    yield f"{module}.up_proj", (inner, hidden)
    yield f"{module}.down_proj", (hidden, inner)


def mlp(config: Config, layer: int) -> Shapes:
    hidden, ffn, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    if family == "gpt_oss":
        # Its experts are tensors of their own, and no modules.
        yield "mlp.router", (config["num_local_experts"], hidden)
    elif family == "mixtral":
        yield "block_sparse_moe.gate", (config["num_local_experts"], hidden)
        for expert in range(config["num_local_experts"]):
            yield f"block_sparse_moe.experts.{expert}.w1", (ffn, hidden)
            yield f"block_sparse_moe.experts.{expert}.w3", (ffn, hidden)
            yield f"block_sparse_moe.experts.{expert}.w2", (hidden, ffn)
    elif layer >= config.get("first_k_dense_replace", layer + 1):
        yield "mlp.gate", (config["n_routed_experts"], hidden)
        for expert in range(config["n_routed_experts"]):
            yield from gated(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
        yield from gated("mlp.shared_experts", hidden, config["moe_intermediate_size"])
    else:
        yield from gated("mlp", hidden, ffn)


def tensor_shapes(config: Config) -> Shapes:
    """Each module that has a `weight`, and the dense shape of that weight."""
    hidden = config["hidden_size"]
    yield "model.embed_tokens", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm", (hidden,)
        yield from ((f"{layer}.{module}", shape) for module, shape in mixer(config, index))
        yield f"{layer}.post_attention_layernorm", (hidden,)
        yield from ((f"{layer}.{module}", shape) for module, shape in mlp(config, index))
    yield "model.norm", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head", (config["vocab_size"], hidden)


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
