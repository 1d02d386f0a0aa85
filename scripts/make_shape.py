#!/usr/bin/env python3
"""Writes a checkpoint of a real model's shape with random weights, for speed and memory runs."""

import argparse
import json
import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from architecture import FOUR_BIT, GROUP_SIZE, Config, make_config, tensor_shapes, write_json

YARN: Config = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
SHAPES = {
    "mistral-7b-v0.3": make_config(
        "mistral",
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=32768,
        rope_theta=1e6,
        sliding_window=None,
    ),
    "smollm2-360m": make_config(
        "llama",
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        num_attention_heads=15,
        num_key_value_heads=5,
        head_dim=64,
        vocab_size=49152,
        rope_theta=1e5,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "qwen3.5-0.8b": make_config(
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        full_attention_interval=4,
        linear_conv_kernel_dim=4,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_num_value_heads=16,
        linear_value_head_dim=128,
        vocab_size=248320,
        rms_norm_eps=1e-6,
        rope_theta=1e7,
        partial_rotary_factor=0.25,
        max_position_embeddings=262144,
        tie_word_embeddings=True,
    ),
    "gpt-oss-20b": make_config(
        "gpt_oss",
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=24,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
        vocab_size=201088,
        rope_theta=150000,
        rope_scaling=YARN | {"factor": 32.0, "truncate": False},
        max_position_embeddings=131072,
        quantization_config={"quant_method": "mxfp4"},
    ),
    # The real one has 61 layers, of which 3 are dense, and 256 experts in each of the others.
    "deepseek-v3-small-mixture": make_config(
        "deepseek_v3",
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=2,
        num_attention_heads=128,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=1,
        moe_intermediate_size=2048,
        n_routed_experts=16,
        num_experts_per_tok=8,
        n_group=4,
        topk_group=3,
        vocab_size=129280,
        rms_norm_eps=1e-6,
        rope_scaling=YARN | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        max_position_embeddings=163840,
    ),
}
SHAPES["mixtral-8x7b"] = (
    SHAPES["mistral-7b-v0.3"]
    | make_config("mixtral", vocab_size=32000, rope_theta=1e6)
    | {"num_local_experts": 8, "num_experts_per_tok": 2}
)
# Tensors are cut from a pool of this many values, which is far quicker than drawing each one.
POOL = 1 << 22
# The standard deviation of a uniform 4-bit level.
LEVEL_STD = 4.61
# That of a uniform level of MXFP4.
MXFP4_STD = 2.93
SIZES = {"U8": 1, "BF16": 2, "U32": 4}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * SIZES[self.dtype]


def mxfp4(name: str, experts: int, outputs: int, inputs: int) -> list[Tensor]:
    groups = (experts, outputs, inputs // 32)
    exponent = 127 - round(math.log2(MXFP4_STD * math.sqrt(inputs)))
    return [
        Tensor(f"{name}_blocks", "U8", (*groups, 16)),
        Tensor(f"{name}_scales", "U8", groups, exponent),
        Tensor(f"{name}_bias", "BF16", (experts, outputs), 0.0, 0.02),
    ]


def beside(config: Config, module: str, outputs: int) -> list[Tensor]:
    """The tensors that are stored beside the weight of `module`."""
    parent, _, name = module.rpartition(".")
    if name == "in_proj_a":
        decay = Tensor(f"{parent}.A_log", "BF16", (outputs,), -2.0, 1.0)
        return [decay, Tensor(f"{parent}.dt_bias", "BF16", (outputs,), 0.0, 1.0)]
    if module.endswith("mlp.gate"):
        return [Tensor(f"{module}.e_score_correction_bias", "BF16", (outputs,), 0.0, 0.02)]
    if config["model_type"] != "gpt_oss" or not name.endswith(("_proj", "router")):
        return []
    tensors = [Tensor(f"{module}.bias", "BF16", (outputs,), 0.0, 0.02)]
    if name == "o_proj":
        tensors += [Tensor(f"{parent}.sinks", "BF16", (config["num_attention_heads"],), 1.0, 1.0)]
    if name == "router":
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        tensors += mxfp4(f"{parent}.experts.gate_up_proj", outputs, 2 * inner, hidden)
        tensors += mxfp4(f"{parent}.experts.down_proj", outputs, hidden, inner)
    return tensors


def plan(config: Config) -> list[Tensor]:
    """The stored tensors, scaled so that each matrix keeps the size of its input."""
    tensors = []
    for module, shape in tensor_shapes(config):
        std = 1 / math.sqrt(shape[-1])
        if len(shape) == 1:
            adds_one = config["model_type"] == "qwen3_5_text" and "linear_attn" not in module
            tensors.append(Tensor(f"{module}.weight", "BF16", shape, 1.0 - adds_one, 0.1))
        elif "quantization" in config and len(shape) == 2:
            groups, scale = (shape[0], shape[1] // GROUP_SIZE), std / LEVEL_STD
            tensors += [
                Tensor(f"{module}.weight", "U32", (shape[0], shape[1] // 8)),
                Tensor(f"{module}.scales", "BF16", groups, scale, scale / 50),
                Tensor(f"{module}.biases", "BF16", groups, -7.5 * scale, scale / 50),
            ]
        else:
            tensors.append(Tensor(f"{module}.weight", "BF16", shape, 0.0, std))
        tensors += beside(config, module, shape[0])
    return tensors


@cache
def pool(dtype: str, mean: float, std: float) -> memoryview:
    rng = np.random.default_rng(0)
    if dtype != "BF16":
        # Random codes, or one exponent throughout.
        return memoryview(bytes([int(mean)]) * POOL if mean else rng.bytes(4 * POOL))
    values = rng.normal(mean, std, POOL).astype(np.float32)
    return memoryview(((values.view(np.uint32) + 0x8000) >> 16).astype("<u2").tobytes())


def write_weights(path: Path, tensors: list[Tensor]) -> None:
    """Streams a safetensors file; the `safetensors` package would hold it all in memory."""
    entries: Config = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.size]
        entries[tensor.name] = dict(dtype=tensor.dtype, shape=tensor.shape, data_offsets=offsets)
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    rng = np.random.default_rng(1)
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            source, left = pool(tensor.dtype, tensor.mean, tensor.std), tensor.size
            while left:
                start = 4 * int(rng.integers(len(source) // 8))
                left -= file.write(source[start : start + left])
    os.replace(partial, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--weights", choices=["bf16", "4bit"], default="bf16")
    parser.add_argument("--layers", type=int, metavar="N", help="instead of the real depth")
    args = parser.parse_args()
    if args.weights == "4bit" and "quantization_config" in SHAPES[args.shape]:
        parser.error(f"{args.shape} has its experts in MXFP4, and takes no --weights")
    config = SHAPES[args.shape] | (FOUR_BIT if args.weights == "4bit" else {})
    if args.layers is not None:
        if args.layers < 1:
            parser.error("--layers must be at least 1")
        config["num_hidden_layers"] = args.layers
    args.out.mkdir(parents=True, exist_ok=True)
    write_weights(args.out / "model.safetensors", plan(config))
    write_json(args.out / "config.json", config)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
