"""Undoes the rearrangements that mlx-lm makes to the tensors of some families."""

import torch

Weights = dict[str, torch.Tensor]


def restore(weights: Weights) -> Weights:
    """Dense `weights` in either layout, in that of `transformers`."""
    weights = dict(weights)
    for undo in (convolutions, latent_expansions, gemma_experts, gpt_oss_experts):
        undo(weights)
    return weights


def modules(weights: Weights, ending: str) -> list[str]:
    """What comes before `ending` in each name that has it."""
    return [name.removesuffix(ending) for name in weights if name.endswith(ending)]


def convolutions(weights: Weights) -> None:
    """Where mlx-lm has turned Qwen's convolutions, it has also added one to its norms."""
    turned = [name for name, it in weights.items() if "conv" in name and it.shape[2:] == (1,)]
    for name in turned:
        weights[name] = weights[name].mT.contiguous()
    if any("linear_attn" in name for name in turned):
        for name in weights:
            if name.endswith("norm.weight") and "linear_attn" not in name:
                weights[name] = weights[name] - 1


def latent_expansions(weights: Weights) -> None:
    for module in modules(weights, ".embed_q.weight"):
        keys = weights.pop(f"{module}.embed_q.weight").mT
        values = weights.pop(f"{module}.unembed_out.weight")
        weights[f"{module}.kv_b_proj.weight"] = torch.cat([keys, values], 1).flatten(0, 1)


def gemma_experts(weights: Weights) -> None:
    for module in modules(weights, ".switch_glu.gate_proj.weight"):
        names = (f"{module}.switch_glu.{part}_proj.weight" for part in ("gate", "up", "down"))
        gate, up, down = map(weights.pop, names)
        weights[f"{module}.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{module}.down_proj"] = down


def gpt_oss_experts(weights: Weights) -> None:
    for block in modules(weights, ".experts.gate_proj.weight"):
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            names = (f"{block}.experts.{part}_proj.{kind}" for part in ("gate", "up", "down"))
            gate, up, down = (weights.pop(name).movedim(1, -1) for name in names)
            fused = torch.stack([gate, up], -1).flatten(-2)
            weights[f"{block}.experts.gate_up_proj{suffix}"] = fused
            weights[f"{block}.experts.down_proj{suffix}"] = down.contiguous()
