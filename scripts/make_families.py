#!/usr/bin/env python3
"""Writes a tiny checkpoint of each family with `save_pretrained`, scaled so that a bug shows."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from architecture import Config

ROOT = Path(__file__).resolve().parent.parent
# Its square is close to the norms' epsilon, so a wrong epsilon changes the result.
EMBEDDING_RMS = 0.003
LOGIT_STD = 2.5
# What a matrix or a norm multiplies the size of its input by.
GAINS = {
    **dict.fromkeys(["q_proj", "k_proj", "q_norm", "k_norm", "q_layernorm", "k_layernorm"], 1.6),
    **dict.fromkeys(["qkv_proj", "c_attn", "query_key_value", "q_b_proj", "kv_b_proj"], 1.5),
    **dict.fromkeys(["o_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h"], 0.01),
    **dict.fromkeys(["out_proj", "w2"], 0.01),
    **dict.fromkeys(["gate", "router", "proj", "shared_expert_gate"], 2.0),
    "lm_head": LOGIT_STD,
}
FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "embedding_norm")
# Those whose norms add one to their weights.
PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# The bounds of tensors that are neither weights nor biases. The delta rule forgets slowly.
UNIFORM = {
    "A_log": (-4.0, 0.0),
    "dt_bias": (-1.5, 1.5),
    "e_score_correction_bias": (-0.2, 0.2),
    "layer_scalar": (0.6, 1.2),
    "sinks": (1.0, 5.0),
}
# Rounding can swap two experts that nearly tie. They share this much of their variance, as those
# that were copied from one dense MLP do, so that such a swap is small beside a fault.
SHARED_BY_EXPERTS = 0.8
MXFP4_LEVELS = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])

SIZES: Config = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA: Config = SIZES | {"intermediate_size": 96, "num_key_value_heads": 1}
LONGROPE: Config = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 8 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
TWO_KINDS: Config = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
YARN: Config = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
OLMO: Config = LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
GEMMA4: Config = (
    LLAMA
    | TWO_KINDS
    | {"intermediate_size": 32, "head_dim": 32, "global_head_dim": 64}
    | {"final_logit_softcapping": 10.0}
)
QWEN3_5: Config = LLAMA | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 24,
}
QWEN_EXPERTS: Config = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
SIGMOID_EXPERTS: Config = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
TOWER: Config = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
# Each folder's `model_type`, and its config.
FAMILIES: dict[str, tuple[str, Config]] = {
    "fixtures/tiny-odd": (
        "llama",
        LLAMA
        | {"vocab_size": 301, "hidden_size": 78, "intermediate_size": 101}
        | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 18},
    ),
    "fixtures/tiny-qwen2": ("qwen2", LLAMA | {"tie_word_embeddings": True}),
    "fixtures/tiny-gemma3": (
        "gemma3_text",
        LLAMA
        | {"hidden_size": 96, "head_dim": 64, "query_pre_attn_scalar": 128, "sliding_window": 8}
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            },
        },
    ),
    "fixtures/tiny-phi3": (
        "phi3",
        LLAMA | {"original_max_position_embeddings": 512, "rope_parameters": LONGROPE},
    ),
    "fixtures/tiny-ministral": (
        "ministral",
        LLAMA
        | {"head_dim": 32, "sliding_window": 8}
        | {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "fixtures/tiny-gpt2": ("gpt2", SIZES | {"max_position_embeddings": 512, "n_inner": 96}),
    "fixtures/tiny-gpt-neox": ("gpt_neox", SIZES | {"intermediate_size": 96}),
    "fixtures/tiny-mixtral": ("mixtral", LLAMA | {"intermediate_size": 64, "num_local_experts": 4}),
    "fixtures/tiny-qwen3-moe": (
        "qwen3_moe",
        LLAMA
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"mlp_only_layers": [0]},
    ),
    "fixtures/tiny-granite": (
        "granite",
        LLAMA
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
        | {"attention_multiplier": 0.125, "logits_scaling": 8.0},
    ),
    "fixtures/tiny-smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2}),
    "fixtures/tiny-olmo2": ("olmo2", OLMO),
    "fixtures/tiny-olmo3": ("olmo3", OLMO | TWO_KINDS | {"rope_scaling": YARN}),
    "fixtures/tiny-ministral3": (
        "ministral3",
        LLAMA
        | {"head_dim": 32}
        | {
            "rope_parameters": YARN
            | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
        },
    ),
    "fixtures/tiny-mistral3": (
        "mistral3",
        {
            "text_config": LLAMA | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1},
            "tie_word_embeddings": False,
        },
    ),
    "fixtures/tiny-gemma2": (
        "gemma2",
        LLAMA
        | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}
        | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 10.0},
    ),
    "fixtures/tiny-gemma4": (
        "gemma4",
        {
            "text_config": GEMMA4
            | {"num_hidden_layers": 4, "layer_types": 2 * TWO_KINDS["layer_types"]}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "pad_token_id": 0}
            | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16},
        },
    ),
    "fixtures/tiny-gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
    ),
    "fixtures/tiny-gpt-oss": (
        "gpt_oss",
        LLAMA
        | {"head_dim": 32, "sliding_window": 8, "rope_parameters": YARN | {"truncate": False}}
        | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"swiglu_limit": 1.5},
    ),
    "fixtures/tiny-deepseek-v3": (
        "deepseek_v3",
        LLAMA
        | SIGMOID_EXPERTS
        | {"n_group": 4, "topk_group": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "fixtures/tiny-glm4-moe": (
        "glm4_moe",
        LLAMA | SIGMOID_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    ),
    "fixtures/tiny-lfm2": (
        "lfm2",
        LLAMA
        | {"num_hidden_layers": 3, "full_attn_idxs": [1]}
        | {"intermediate_size": 130, "block_multiple_of": 32},
    ),
    "fixtures/tiny-qwen3.5": (
        "qwen3_5",
        {
            "text_config": QWEN3_5
            | {"num_hidden_layers": 3, "intermediate_size": 64, "tie_word_embeddings": True}
            | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
            "vision_config": TOWER
            | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4},
            "tie_word_embeddings": True,
        },
    ),
    "fixtures/tiny-qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN_EXPERTS),
    "fixtures/tiny-qwen3-next": ("qwen3_next", QWEN3_5 | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "examples/custom_model/tiny-arcee": ("arcee", LLAMA),
}


def embedding_rms(config: Any) -> float:
    """A model that normalises its branches' outputs cannot have a small residual stream."""
    if config.model_type.startswith("gemma"):
        return 1 / math.sqrt(config.hidden_size)
    return 1.0 if config.model_type.startswith("olmo") else EMBEDDING_RMS


def gain_of(config: Any, module: str, is_final_norm: bool) -> float:
    if is_final_norm and config.tie_word_embeddings:
        return LOGIT_STD / (embedding_rms(config) * math.sqrt(config.hidden_size))
    gain = GAINS.get(module.removesuffix("_bias"), 1.0)
    if config.model_type == "gemma4_text" and module in ("q_norm", "k_norm"):
        # Its scores are not scaled.
        return gain * 0.38
    return gain * getattr(config, "logits_scaling", 1.0) if module == "lm_head" else gain


def on_mxfp4_levels(values: Any) -> Any:
    """The nearest values that MXFP4 holds exactly, so that a test can pack them."""
    scale = 2.0 ** math.ceil(math.log2(np.abs(values).max() / 6))
    return MXFP4_LEVELS[np.abs(values[..., None] / scale - MXFP4_LEVELS).argmin(-1)] * scale


def make_values(config: Any, name: str, shape: list[int], rng: np.random.RandomState) -> Any:
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    family, is_gated_norm = config.model_type, "linear_attn.norm" in name
    is_final_norm = module in FINAL_NORMS and not is_gated_norm
    gain = gain_of(config, module, is_final_norm)

    if module in UNIFORM:
        return rng.uniform(*UNIFORM[module], shape)
    if module in ("embed_tokens", "embed_in", "wte", "wpe"):
        return rng.normal(0, embedding_rms(config), shape)
    if name.endswith("bias"):
        # Larger biases would make a few tokens follow every prompt.
        return rng.normal(0, (0.25 if family in ("qwen2", "gpt_oss") else 0.06) * gain, shape)
    if len(shape) == 1:
        # With a tied head, a final norm of one sign would make each token predict itself.
        signs = rng.choice([-1, 1], shape) if is_final_norm else 1
        adds_one = family in PLUS_ONE and not is_gated_norm
        return rng.uniform(0.5, 1.5, shape) * gain * signs - adds_one
    values, is_experts = rng.normal(0, 1, shape), ".experts." in name
    if is_experts:
        shared = rng.normal(0, math.sqrt(SHARED_BY_EXPERTS), shape[1:])
        values = shared + values * math.sqrt(1 - SHARED_BY_EXPERTS)
    if family == "gpt_oss" and is_experts:
        return on_mxfp4_levels(values * gain / math.sqrt(shape[1]))
    return values * gain / math.sqrt(shape[0] if family == "gpt2" else shape[-1])


@torch.no_grad()
def write(folder: Path, family: str, fields: Config) -> None:
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if "text_config" in fields:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model, text_config = classes[type(config)](config), config.get_text_config()
    # Unlike `default_rng`, this generator gives the same stream in every NumPy release.
    rng = np.random.RandomState(list(family.encode()))
    buffers = (it for it in model.named_buffers() if it[0].rpartition(".")[2] in UNIFORM)
    for name, tensor in [*model.named_parameters(), *buffers]:
        tensor.copy_(torch.tensor(make_values(text_config, name, list(tensor.shape), rng)))
    model.to(torch.bfloat16).save_pretrained(folder)
    print(f"wrote {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="only these of them")
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR")
    args = parser.parse_args()
    if unknown := set(args.folders) - FAMILIES.keys():
        parser.error(f"{', '.join(unknown)} is not among {', '.join(FAMILIES)}")
    transformers.logging.disable_progress_bar()
    for folder in args.folders or FAMILIES:
        write(args.root / folder, *FAMILIES[folder])


if __name__ == "__main__":
    main()
