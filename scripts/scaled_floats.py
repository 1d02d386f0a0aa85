"""Widens the matrices that are published as small floats with scales: FP8 and MXFP4."""

import math
from typing import Any

import torch

from mlx_layouts import Weights, modules

MXFP4_LEVELS = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def widen(weights: Weights, scheme: dict[str, Any]) -> Weights:
    """`weights`, which are in f32, with each scale multiplied into its matrix."""
    weights = dict(weights)
    for stack in modules(weights, "_blocks"):
        blocks, scales = weights.pop(f"{stack}_blocks"), weights.pop(f"{stack}_scales")
        # GPT-OSS keeps dense experts as `[inputs, outputs]`.
        weights[stack] = mxfp4(blocks.int(), scales).mT.contiguous()
    for ending in ("_scale_inv", "_scale"):
        for name in [name for name in modules(weights, ending) if name in weights]:
            scales = weights.pop(name + ending)
            weights[name] = by_block(weights[name], scales, scheme.get("weight_block_size"))
    return weights


def mxfp4(blocks: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    levels = torch.tensor(MXFP4_LEVELS + [-level for level in MXFP4_LEVELS])
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    return (levels[codes] * (exponents[..., None] - 127).exp2()).flatten(-2)


def by_block(values: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    """There is one scale for the matrix, for each row or for each block."""
    while scales.dim() < values.dim():
        scales = scales[..., None]
    for axis in (-2, -1):
        size, count = values.shape[axis], scales.shape[axis]
        fits = block and math.ceil(size / block[axis]) == count
        run = block[axis] if block and fits else math.ceil(size / count)
        scales = scales.repeat_interleave(run, axis).narrow(axis, 0, size)
    return values * scales
