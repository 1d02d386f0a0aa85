#!/usr/bin/env python3
"""Writes tiny-stablelm: random weights, scaled so that a bug in the model shows."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).resolve().parent
VOCABULARY, HIDDEN, INNER, KEYS, LAYERS = 320, 64, 96, 32, 2
CONFIG = {
    "architectures": ["StableLmForCausalLM"],
    "model_type": "stablelm",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "use_parallel_residual": True,
    "partial_rotary_factor": 1.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Outputs, inputs and gain. Attention is sharp, and the residual stream stays so small that the
# norms' epsilon matters.
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN, 1.7),
    "self_attn.k_proj": (KEYS, HIDDEN, 1.7),
    "self_attn.v_proj": (KEYS, HIDDEN, 1.0),
    "self_attn.o_proj": (HIDDEN, HIDDEN, 0.01),
    "mlp.gate_proj": (INNER, HIDDEN, 1.0),
    "mlp.up_proj": (INNER, HIDDEN, 1.0),
    "mlp.down_proj": (HIDDEN, INNER, 0.01),
}


def main() -> None:
    rng = np.random.RandomState(5)
    weights = {
        "model.embed_tokens.weight": rng.normal(0.001, 0.003, (VOCABULARY, HIDDEN)),
        "lm_head.weight": rng.normal(0, 2.5 / math.sqrt(HIDDEN), (VOCABULARY, HIDDEN)),
    }
    layers = [f"model.layers.{index}" for index in range(LAYERS)]
    for norm in ["model.norm", *(f"{layer}.input_layernorm" for layer in layers)]:
        weights[f"{norm}.weight"] = rng.uniform(0.5, 1.5, HIDDEN)
        weights[f"{norm}.bias"] = rng.normal(0, 0.2, HIDDEN)
    for layer in layers:
        for name, (outputs, inputs, gain) in PROJECTIONS.items():
            std = gain / math.sqrt(inputs)
            weights[f"{layer}.{name}.weight"] = rng.normal(0, std, (outputs, inputs))

    folder = HERE / "tiny-stablelm"
    folder.mkdir(exist_ok=True)
    halves = {name: values.astype(np.float16) for name, values in weights.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n", encoding="utf-8")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(HERE.parent.parent / "fixtures" / "tiny-llama" / name, folder)


if __name__ == "__main__":
    main()
