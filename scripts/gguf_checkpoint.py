"""Reads a GGUF file for the oracle, through `transformers` and the `gguf` package."""

import json
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import trained_tokenizer

# GGUF's names for the settings of a scaled RoPE, and those of `transformers`.
ROPE_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


@cache
def reader(path: Path) -> Any:
    return gguf.GGUFReader(path)


def field(path: Path, key: str) -> Any:
    """A value of the metadata, or `None`. `{}` in `key` stands for the architecture."""
    fields = reader(path).fields
    found = fields.get(key.format(fields["general.architecture"].contents()))
    return found.contents() if found else None


def tensors(path: Path) -> list[tuple[str, Any, list[int], Any]]:
    """Each tensor's name, type, shape and data, sorted by name. A stack counts as its experts."""
    found = []
    for tensor in reader(path).tensors:
        kind, shape = tensor.tensor_type, tensor.shape[::-1].tolist()
        if tensor.name.endswith("_exps.weight"):
            module = tensor.name.removesuffix("_exps.weight")
            for index, expert in enumerate(tensor.data):
                found.append((f"{module}.{index}.weight", kind, shape[1:], expert))
        else:
            found.append((tensor.name, kind, shape, tensor.data))
    return sorted(found, key=lambda tensor: tensor[0].encode())


def stored_bytes(path: Path) -> Iterator[tuple[str, str, list[int], Any]]:
    return ((name, kind.name, shape, data.data) for name, kind, shape, data in tensors(path))


def stored_values(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for name, kind, _, data in tensors(path):
        yield name, torch.tensor(gguf.dequantize(data, kind))


def rope_scaling(path: Path) -> dict[str, Any]:
    for tensor in reader(path).tensors:
        if tensor.name == "rope_freqs.weight":
            factors = dict.fromkeys(("short_factor", "long_factor"), tensor.data.tolist())
            return {"rope_type": "longrope", "factor": 1.0} | factors
    stated = {name: field(path, "{}.rope.scaling." + key) for key, name in ROPE_SCALING.items()}
    stated["factor"] = stated["factor"] or field(path, "{}.rope.scale_linear")
    kind = field(path, "{}.rope.scaling.type") or "linear"
    if kind == "none" or not stated["factor"]:
        return {}
    if kind == "yarn" and (more := field(path, "{}.rope.scaling.attn_factor")):
        stated["attention_factor"] = more * (1 + 0.1 * math.log(max(stated["factor"], 1)))
    return {"rope_type": kind} | {key: value for key, value in stated.items() if value is not None}


@cache
def read_config(path: Path) -> Any:
    """The config that `transformers` derives, with what the file states and it would leave out."""
    derived = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name).to_dict()
    config = {key: value for key, value in derived.items() if not key.startswith("_")}
    config["rope_parameters"] |= rope_scaling(path)
    if head_dim := field(path, "{}.attention.key_length"):
        config["head_dim"] = head_dim
    if inner := field(path, "{}.expert_feed_forward_length"):
        config["moe_intermediate_size"] = inner
    if field(path, "general.architecture") == "llama":
        window = field(path, "{}.attention.sliding_window") or None
        config |= {"model_type": "mistral" if window else "llama", "sliding_window": window}
    return json.loads(json.dumps(config))


def load_tokenizer(path: Path) -> Any:
    model = field(path, "tokenizer.ggml.model")
    if model in (None, "none", "no_vocab"):
        return None
    adds_space = field(path, "tokenizer.ggml.add_space_prefix") is not False
    return trained_tokenizer.of_gguf(path, model, field(path, "tokenizer.ggml.pre"), adds_space)
