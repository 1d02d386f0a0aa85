#!/usr/bin/env python3
"""Writes a tiny checkpoint of each family with `save_pretrained`, scaled so that a bug shows."""

import argparse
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
    **dict.fromkeys(["q_proj", "k_proj", "q_norm", "k_norm"], 1.6),
    **dict.fromkeys(["qkv_proj", "c_attn", "query_key_value"], 1.5),
    **dict.fromkeys(["o_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h"], 0.01),
    "gate": 2.0,
    "lm_head": LOGIT_STD,
}
FINAL_NORMS = ("norm", "ln_f", "final_layer_norm")
# Rounding can swap two experts that nearly tie. They share this much of their variance, as those
# that were copied from one dense MLP do, so that such a swap is small beside a fault.
SHARED_BY_EXPERTS = 0.8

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
    "examples/custom_model/tiny-arcee": ("arcee", LLAMA),
}


def make_values(config: Any, name: str, shape: list[int], rng: np.random.RandomState) -> Any:
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    gemma, hidden = config.model_type == "gemma3_text", config.hidden_size
    # Gemma normalises each branch, so its residual stream cannot be small.
    embedding_rms = 1 / math.sqrt(hidden) if gemma else EMBEDDING_RMS
    gain = GAINS.get(module, 1.0)
    if module in FINAL_NORMS and config.tie_word_embeddings:
        gain = LOGIT_STD / (embedding_rms * math.sqrt(hidden))

    if module in ("embed_tokens", "embed_in", "wte", "wpe"):
        return rng.normal(0, embedding_rms, shape)
    if name.endswith(".bias"):
        # Larger biases would make a few tokens follow every prompt.
        return rng.normal(0, (0.25 if config.model_type == "qwen2" else 0.06) * gain, shape)
    if len(shape) == 1:
        # With a tied head, a final norm of one sign would make each token predict itself.
        signs = rng.choice([-1, 1], shape) if module in FINAL_NORMS else 1
        return rng.uniform(0.5, 1.5, shape) * gain * signs - gemma
    values = rng.normal(0, 1, shape)
    if len(shape) == 3:
        shared = rng.normal(0, math.sqrt(SHARED_BY_EXPERTS), shape[1:])
        values = shared + values * math.sqrt(1 - SHARED_BY_EXPERTS)
    return values * gain / math.sqrt(shape[0] if config.model_type == "gpt2" else shape[-1])


@torch.no_grad()
def write(folder: Path, family: str, fields: Config) -> None:
    config = transformers.AutoConfig.for_model(family, **fields)
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    # Unlike `default_rng`, this generator gives the same stream in every NumPy release.
    rng = np.random.RandomState(list(family.encode()))
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.tensor(make_values(config, name, list(parameter.shape), rng)))
    model.to(torch.bfloat16).save_pretrained(folder)
    print(f"wrote {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR")
    root = parser.parse_args().root
    transformers.logging.disable_progress_bar()
    for folder, (family, fields) in FAMILIES.items():
        write(root / folder, family, fields)


if __name__ == "__main__":
    main()
