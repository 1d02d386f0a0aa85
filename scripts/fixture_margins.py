#!/usr/bin/env python3
"""Prints how far honest bf16 and some small bugs move each fixture's log-probs.

Each figure is the gate's measure for the reduced class: the worst prompt's mean error, in nats,
over the oracle's five best tokens. Good weights keep bf16 far below 0.25 and the bugs above it.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import checkpoint
import oracle
import wrappers


def worst_mean_error(model: Any, truths: list[dict[str, Any]]) -> float:
    errors = []
    for truth in truths:
        logprobs = oracle.teacher_forced(model, truth["prompt_ids"], truth["token_ids"])
        ours = logprobs.gather(1, torch.tensor(truth["top_ids"]))
        errors.append(float((ours - torch.tensor(truth["top_logprobs"])).abs().mean()))
    return max(errors)


def report(folder: Path) -> str:
    config, weights = wrappers.text_parts(folder)
    exact = checkpoint.build_model(config, weights)
    prompts = oracle.gate_prompts(folder, config["vocab_size"])
    truths = [oracle.greedy(exact, prompt, top=5) for prompt in prompts]

    factors = {"epsilon x 10": ("rms_norm_eps", 10), "theta x 2": ("rope_theta", 2)}
    bugs = {bug: {key: config[key] * by} for bug, (key, by) in factors.items() if key in config}
    if config.get("sliding_window"):
        bugs["window + 1"] = {"sliding_window": config["sliding_window"] + 1}
    models = {"bf16": checkpoint.build_model(config, weights, torch.bfloat16)}
    models |= {name: checkpoint.build_model(config | bug, weights) for name, bug in bugs.items()}
    errors = [f"{name} {worst_mean_error(model, truths):.3f}" for name, model in models.items()]
    distinct = len({token for truth in truths for token in truth["token_ids"]})
    return f"{folder.name}: {distinct} distinct greedy tokens; {', '.join(errors)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    for folder in parser.parse_args().folders:
        print(report(folder), flush=True)


if __name__ == "__main__":
    main()
