#!/usr/bin/env python3
"""Writes what `transformers` gives for each family's settings, for tests/checkpoints/families.rs.

The script stops unless a setting moves a log-prob well past the tests' limit.
"""

import transformers

import checkpoint
from architecture import Config
from expected_forms import ROOT, Form, seeded_ids
from make_families import LONGROPE

FAMILIES = ["qwen2", "gemma3", "phi3", "ministral", "gpt2", "gpt-neox", "mixtral", "qwen3-moe"]
WINDOW: Config = {"use_sliding_window": True, "sliding_window": 8}
SECOND_LAYER: Config = WINDOW | {"max_window_layers": 1, "layer_types": None}
# Shorter than the prompt.
SHORT: Config = {"max_position_embeddings": 32}
# Each case's fixture, its changes to the config, and what a reader that ignored them would see.
SETTINGS: dict[str, tuple[str, Config, Config]] = {
    "deepseek-v3-halves": ("deepseek-v3", {"rope_interleave": False}, {"rope_interleave": True}),
    "deepseek-v3-one-group": ("deepseek-v3", {"n_group": 1, "topk_group": 1}, {"n_group": 4}),
    "deepseek-v3-unnormalised": (
        "deepseek-v3",
        {"norm_topk_prob": False},
        {"norm_topk_prob": True},
    ),
    "gemma2-uncapped": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"attn_logit_softcapping": 4.0},
    ),
    "gpt-oss-alpha": ("gpt-oss", {"swiglu_alpha": 0.2}, {"swiglu_alpha": 1.702}),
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
    "ministral3-window": ("ministral3", {"sliding_window": 8}, {"sliding_window": None}),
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
    "qwen3-next-unnormalised": ("qwen3-next", {"norm_topk_prob": False}, {"norm_topk_prob": True}),
    "smollm3-window": ("smollm3", WINDOW | {"layer_types": None}, {"use_sliding_window": False}),
}


def with_biases(form: Form, *modules: str) -> Form:
    """The bias of each module whose name ends so is the first column of its weight."""
    for name, weight in list(form.weights.items()):
        if name.removesuffix(".weight").endswith(modules):
            form.weights[name.replace(".weight", ".bias")] = weight.flatten(1)[:, 0]
    return form


def deepseek_with_plain_queries() -> Form:
    """Each `q_proj` is the values of `q_b_proj` twice over."""
    form = Form("tiny-deepseek-v3", q_lora_rank=None, attention_bias=True)
    for name in [name for name in form.weights if ".q_" in name]:
        weight = form.weights.pop(name)
        if "q_b_proj" in name:
            form.weights[name.replace("q_b_", "q_")] = weight.repeat(2, 1).reshape(len(weight), -1)
    return with_biases(form, "with_mqa", "o_proj")


def main() -> None:
    prompt = seeded_ids(40)
    cases = {family: Form(f"tiny-{family}").case(prompt) for family in FAMILIES}
    llama = with_biases(Form("tiny-llama", attention_bias=True, mlp_bias=True), "_proj")
    cases["llama-with-biases"] = llama.case(prompt, {"attention_bias": False}, {"mlp_bias": False})
    lfm2 = with_biases(Form("tiny-lfm2", conv_bias=True), "conv.conv", "in_proj", "conv.out_proj")
    cases["lfm2-with-biases"] = lfm2.case(prompt, {"conv_bias": False})
    deepseek = deepseek_with_plain_queries()
    cases["deepseek-with-plain-queries"] = deepseek.case(prompt, {"attention_bias": False})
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
