"""The config and the tensors of a Llama, Mistral, Mixtral or Qwen3 checkpoint of a given size."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Config = dict[str, Any]

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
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


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each module that has a `weight`, and the dense shape of that weight."""
    hidden, ffn, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "model.embed_tokens", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm", (hidden,)
        yield f"{layer}.self_attn.q_proj", (queries, hidden)
        yield f"{layer}.self_attn.k_proj", (keys, hidden)
        yield f"{layer}.self_attn.v_proj", (keys, hidden)
        yield f"{layer}.self_attn.o_proj", (hidden, queries)
        if config["model_type"] == "qwen3":
            yield f"{layer}.self_attn.q_norm", (head,)
            yield f"{layer}.self_attn.k_norm", (head,)
        yield f"{layer}.post_attention_layernorm", (hidden,)
        if experts := config.get("num_local_experts"):
            yield f"{layer}.block_sparse_moe.gate", (experts, hidden)
            for expert in (f"{layer}.block_sparse_moe.experts.{n}" for n in range(experts)):
                yield f"{expert}.w1", (ffn, hidden)
                yield f"{expert}.w3", (ffn, hidden)
                yield f"{expert}.w2", (hidden, ffn)
            continue
        yield f"{layer}.mlp.gate_proj", (ffn, hidden)
        yield f"{layer}.mlp.up_proj", (ffn, hidden)
        yield f"{layer}.mlp.down_proj", (hidden, ffn)
    yield "model.norm", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head", (config["vocab_size"], hidden)


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
