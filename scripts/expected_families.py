#!/usr/bin/env python3
"""Writes what `transformers` gives for each family's settings, for tests/checkpoints/families.rs.

The script stops unless a setting moves a log-prob well past the tests' limit.
"""

import transformers

import checkpoint
from architecture import Config
from expected_forms import ROOT, Case, Form, seeded_ids
from make_families import LONGROPE

FAMILIES = ["qwen2", "gemma3", "phi3", "ministral", "gpt2", "gpt-neox", "mixtral", "qwen3-moe"]
WINDOW: Config = {"use_sliding_window": True, "sliding_window": 8}
SECOND_LAYER: Config = WINDOW | {"max_window_layers": 1, "layer_types": None}
# Shorter than the prompt.
SHORT: Config = {"max_position_embeddings": 32}
# Each case's fixture, its changes to the config, and what a reader that ignored them would see.
SETTINGS: dict[str, tuple[str, Config, Config]] = {
    "gpt-neox-in-sequence": (
        "gpt-neox",
        {"use_parallel_residual": False},
        {"use_parallel_residual": True},
    ),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}, {"scale_attn_weights": True}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}, {"hidden_act": "silu"}),
    "llama-linear-past-the-stated-length": (
        "llama",
        SHORT | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": None},
    ),
    "llama-yarn-past-the-stated-length": (
        "llama",
        SHORT | {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": None},
    ),
    "mistral-mixed-windows": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"layer_types": ["sliding_attention"] * 2},
    ),
    "mixtral-window": ("mixtral", {"sliding_window": 8}, {"sliding_window": None}),
    "phi3-long": (
        "phi3",
        {"original_max_position_embeddings": 39},
        {"rope_parameters": LONGROPE | {"long_factor": LONGROPE["short_factor"]}},
    ),
    "phi3-window": ("phi3", {"sliding_window": 8}, {"sliding_window": None}),
    "qwen2-window-from-layer-1": ("qwen2", SECOND_LAYER, {"max_window_layers": 0}),
    "qwen3-window-from-layer-1": ("qwen3", SECOND_LAYER, {"max_window_layers": 0}),
    "qwen3-moe-normalised": ("qwen3-moe", {"norm_topk_prob": True}, {"norm_topk_prob": False}),
    "qwen3-moe-window": ("qwen3-moe", WINDOW, {"use_sliding_window": False}),
}


def llama_with_biases() -> Case:
    """Each projection's bias is the first column of its weight."""
    form = Form("tiny-llama", attention_bias=True, mlp_bias=True)
    for name in [name for name in form.weights if name.endswith("_proj.weight")]:
        form.weights[name.replace(".weight", ".bias")] = form.weights[name][:, 0]
    return form.case(seeded_ids(40), {"attention_bias": False}, {"mlp_bias": False})


def main() -> None:
    prompt = seeded_ids(40)
    cases = {family: Form(f"tiny-{family}").case(prompt) for family in FAMILIES}
    cases["llama-with-biases"] = llama_with_biases()
    settings = {
        name: Form(f"tiny-{fixture}", **fields).case(prompt, misreading)
        | {"fixture": fixture, "config": fields}
        for name, (fixture, fields, misreading) in SETTINGS.items()
    }
    expected = {"version": 1, "oracle_version": transformers.__version__}
    path = ROOT / "tests" / "checkpoints" / "families.json"
    checkpoint.write_compact_json(path, expected | {"cases": cases, "settings": settings})


if __name__ == "__main__":
    main()
