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


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "U32" else 2)


def plan(config: Config) -> list[Tensor]:
    """The stored tensors, scaled so that each matrix keeps the size of its input."""
    tensors = []
    for module, shape in tensor_shapes(config):
        std = 1 / math.sqrt(shape[-1])
        if len(shape) == 1:
            tensors.append(Tensor(f"{module}.weight", "BF16", shape, 1.0, 0.1))
        elif "quantization" in config:
            groups, scale = (shape[0], shape[1] // GROUP_SIZE), std / LEVEL_STD
            tensors += [
                Tensor(f"{module}.weight", "U32", (shape[0], shape[1] // 8)),
                Tensor(f"{module}.scales", "BF16", groups, scale, scale / 50),
                Tensor(f"{module}.biases", "BF16", groups, -7.5 * scale, scale / 50),
            ]
        else:
            tensors.append(Tensor(f"{module}.weight", "BF16", shape, 0.0, std))
    return tensors


@cache
def pool(dtype: str, mean: float, std: float) -> memoryview:
    rng = np.random.default_rng(0)
    if dtype == "U32":
        return memoryview(rng.bytes(4 * POOL))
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
