#!/usr/bin/env python3
"""Writes goldens for `opsel gate` and `opsel diff` with `transformers`. See docs/goldens.md."""

import argparse
import io
import random
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import activations
import checkpoint
import lengths
import wrappers
from checkpoint import InputError

FORMAT_VERSION = 1
STEPS = 16
TOP = 20
MAX_PROMPT_IDS = 320
NEAR_TIE_MNATS = 500
# Eager attention holds the scores of a whole pass, so a longer prompt is fed in parts.
CHUNK = 1024
# Activations come from one pass with logits for every token, which bounds their prompt.
MAX_TRACED_IDS = 8192
PROMPT_TEXTS = Path(__file__).resolve().parent.parent / "proof" / "prompts.json"
# With their continuations, these cross the edges of 16-, 32- and 64-token blocks.
SEEDED_LENGTHS = (5, 1, 2, 8, 9, 15, 16, 17, 24, 31, 32, 33, 50, 64, 70, MAX_PROMPT_IDS)


def gate_prompts(folder: Path, vocabulary: int) -> list[list[int]]:
    tokenizer = checkpoint.load_tokenizer(folder)
    if tokenizer is None:
        rng = random.Random(0)
        return [[int(rng.random() * vocabulary) for _ in range(n)] for n in SEEDED_LENGTHS]
    return [tokenizer.encode(text)[:MAX_PROMPT_IDS] for text in checkpoint.read_json(PROMPT_TEXTS)]


def far_ids(folder: Path, vocabulary: int, length: int) -> list[int]:
    """A prompt of `length` ids. Its phrases are shuffled, so that no part repeats another."""
    rng, tokenizer = random.Random(length), checkpoint.load_tokenizer(folder)
    if tokenizer is None:
        return [int(rng.random() * vocabulary) for _ in range(length)]
    phrases = re.split(r"(?<=[.,;:]) ", " ".join(checkpoint.read_json(PROMPT_TEXTS)))
    chosen = (phrases[int(rng.random() * len(phrases))] for _ in range(length))
    return list(tokenizer.encode(" ".join(chosen), verbose=False)[:length])


def far_prompts(model: Any, folder: Path, longest: int, reach: int | None) -> list[list[int]]:
    """A prompt well past each length at which the model changes, unless `longest` is already."""
    room, prompts = lengths.positions(model) - STEPS + 1, []
    for change in lengths.changes(model):
        length = min(lengths.well_past(change), room, reach or room)
        if length > max(longest, change):
            print(f"the model changes at {change} tokens, so one prompt has {length}")
            prompts.append(far_ids(folder, vocabulary_of(model), length))
            longest = length
    return prompts


def vocabulary_of(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


@torch.inference_mode()
def greedy(model: Any, prompt: list[int], steps: int = STEPS, top: int = TOP) -> dict[str, Any]:
    """The greedy continuation of `prompt`, past any EOS, and each step's best log-probs."""
    top_ids, top_logprobs = [], []
    switches, ids = lengths.rope_switches(model), list(prompt)
    cache, fed = None, 0
    for _ in range(steps):
        # The cached keys have the angles of the length before the switch, so they are made anew.
        if len(ids) - 1 in switches:
            cache, fed = None, 0
        while fed < len(ids):
            part = ids[fed:] if switches else ids[fed : fed + CHUNK]
            output = model(torch.tensor([part]), cache=cache, use_cache=True, logits_to_keep=1)
            cache, fed = output.cache, fed + len(part)
        # A stable sort puts the lowest id first on a tie, as `GreedyArgmax` does.
        best = output.logits[0, -1].double().log_softmax(-1).sort(descending=True, stable=True)
        top_ids.append(best.indices[:top].tolist())
        top_logprobs.append([round(value, 5) for value in best.values[:top].tolist()])
        ids.append(top_ids[-1][0])
    return {
        "prompt_ids": prompt,
        "token_ids": [step[0] for step in top_ids],
        "top_ids": top_ids,
        "top_logprobs": top_logprobs,
    }


@torch.inference_mode()
def teacher_forced(model: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Row `i` holds the log-probs that follow `prompt` and the first `i` of `tokens`."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits: torch.Tensor = model(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0]
    return logits.double().log_softmax(-1)


def provenance_of(name: str, folder: Path) -> dict[str, Any]:
    return {
        "oracle": "transformers",
        "oracle_version": transformers.__version__,
        "dtype": "float32",
        "model": folder.resolve().name if Path(name).exists() else name,
        "weights_sha256": checkpoint.weights_sha256(folder),
        "config": checkpoint.read_config(folder),
    }


def write_activations(
    model: Any, folder: Path, provenance: dict[str, Any], goldens: dict[str, Any], out: Path
) -> None:
    """Traces the longest of the 16 prompts, and one on each other side of the model's changes."""
    prompts, far = prompt_ids(goldens, "prompts"), prompt_ids(goldens, "far_prompts")
    longest = max(prompts, key=len)
    short = [longest[:switch] for switch in lengths.rope_switches(model) if switch < len(longest)]
    traced = [longest, *short, *(ids for ids in far if len(ids) <= MAX_TRACED_IDS)]
    names = activations.stored_names(model, checkpoint.stored_values(folder))
    packed = folder.is_file() or any(key.startswith("quantization") for key in provenance["config"])
    content, *further = (activations.record(model, ids, names, packed) for ids in traced)
    if left_out := activations.left_out(model, content):
        print(f"activations.json has no samples of {', '.join(left_out)}")
    if further:
        content["further"] = further
    header = {"version": activations.FORMAT_VERSION, "provenance": provenance}
    checkpoint.write_compact_json(out / "activations.json", header | content)
    print(f"wrote {out / 'activations.json'}")


def prompt_ids(goldens: dict[str, Any], key: str) -> list[list[int]]:
    return [prompt["prompt_ids"] for prompt in goldens.get(key, [])]


def write_goldens(name: str, out: Path, reach: int | None = None) -> None:
    folder = checkpoint.locate(name)
    model, provenance = wrappers.load_text_model(folder), provenance_of(name, folder)
    prompts = gate_prompts(folder, vocabulary_of(model))
    goldens: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "provenance": provenance,
        "prompts": [greedy(model, ids) for ids in prompts],
    }
    if far := far_prompts(model, folder, max(map(len, prompts)), reach):
        goldens["far_prompts"] = [greedy(model, ids) for ids in far]
    checkpoint.write_compact_json(out / "goldens.json", goldens)
    print(f"wrote {out / 'goldens.json'}")
    write_activations(model, folder, provenance, goldens, out)


def add_activations(name: str, goldens: Path) -> None:
    """Writes activations.json beside goldens of this checkpoint, which stay as they are."""
    folder = checkpoint.locate(name)
    stored = read_goldens(goldens / "goldens.json", folder)
    model = wrappers.load_text_model(folder)
    write_activations(model, folder, provenance_of(name, folder), stored, goldens)


def read_goldens(goldens_path: Path, folder: Path) -> dict[str, Any]:
    """Goldens, provided that they were made from the checkpoint in `folder`."""
    goldens: dict[str, Any] = checkpoint.read_json(goldens_path)
    try:
        if goldens["version"] != FORMAT_VERSION:
            raise InputError(f"{goldens_path} has version {goldens['version']}, not 1")
        provenance = goldens["provenance"]
        if provenance["weights_sha256"] != checkpoint.weights_sha256(folder):
            raise InputError(f"{goldens_path} was made from other weights than those in {folder}")
        if provenance["config"] != checkpoint.read_config(folder):
            raise InputError(f"{goldens_path} was made with another config than that in {folder}")
        if not prompt_ids(goldens, "prompts"):
            raise InputError(f"{goldens_path} has no prompts")
        return goldens
    except (KeyError, TypeError) as error:
        raise InputError(f"{goldens_path} is not a whole goldens file: {error!r}") from error


def write_npy(path: Path, rows: list[list[int]]) -> None:
    buffer = io.BytesIO()
    np.save(buffer, np.array(rows, dtype="<i4"))
    checkpoint.write_whole(path, buffer.getvalue())
    print(f"wrote {path}")


def write_pair(name: str, goldens: Path, lane: str) -> bool:
    """Writes the golden pair of `lane`, and tells whether each gap is a near-tie at most."""
    if not re.fullmatch(r"[\w.-]+", lane):
        raise InputError(f"{lane!r} is not a lane name such as cpu or tenstorrent-simulator")
    folder = checkpoint.locate(name)
    prompts = prompt_ids(read_goldens(goldens / "goldens.json", folder), "prompts")
    source = goldens / f"our_ids_{lane}.i32"
    if not source.exists():
        raise InputError(f"{source} is missing; `opsel gate --bootstrap` writes it")
    raw, size = source.read_bytes(), 4 * len(prompts) * STEPS
    if len(raw) != size:
        raise InputError(f"{source} has {len(raw)} bytes, not {size}")
    ours: list[list[int]] = np.frombuffer(raw, dtype="<i4").reshape(-1, STEPS).tolist()
    model = wrappers.load_text_model(folder)
    for token in (token for row in ours for token in row):
        if not 0 <= token < vocabulary_of(model):
            raise InputError(f"{source} holds the id {token}, which is outside the vocabulary")

    gaps: list[list[int]] = []
    for prompt, tokens in zip(prompts, ours, strict=True):
        logprobs = teacher_forced(model, prompt, tokens)
        gap = logprobs.amax(-1) - logprobs[range(STEPS), tokens]
        gaps.append((gap * 1000).round().int().tolist())
    write_npy(goldens / f"our_ids_{lane}.npy", ours)
    write_npy(goldens / f"neartie_gap_mnats_{lane}.npy", gaps)
    largest = max(map(max, gaps))
    print(f"largest gap: {largest} millinats (the gate allows {NEAR_TIE_MNATS})")
    return largest <= NEAR_TIE_MNATS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    goldens = commands.add_parser("goldens", help="write goldens.json and activations.json")
    goldens.add_argument("--out", type=Path, required=True, metavar="DIR")
    goldens.add_argument("--reach", type=int, metavar="N", help="the most tokens in a prompt")
    pair = commands.add_parser("pair", help="turn a lane's bootstrap into its golden pair")
    pair.add_argument("--lane", required=True, help="such as cpu or tenstorrent-simulator")
    add = commands.add_parser("activations", help="add activations.json to existing goldens")
    for command in (pair, add):
        command.add_argument("--goldens", type=Path, required=True, metavar="DIR")
    for command in (goldens, pair, add):
        command.add_argument("model", metavar="MODEL", help="a folder, a GGUF file or a hub id")
    args = parser.parse_args()
    try:
        if args.command == "pair":
            return 0 if write_pair(args.model, args.goldens, args.lane) else 1
        if args.command == "activations":
            add_activations(args.model, args.goldens)
        else:
            write_goldens(args.model, args.out, args.reach)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
