"""Reads a checkpoint the way the oracle needs it: found, hashed, and loaded in f32.

Where a function takes a `source`, that is a folder or a GGUF file.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import safe_open

import trained_tokenizer

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class InputError(Exception):
    """Bad input. The message names the cause."""


def gguf() -> ModuleType:
    """Imported late, so that safetensors checkpoints need no `gguf` package."""
    import gguf_checkpoint

    return gguf_checkpoint


def locate(model: str) -> Path:
    """The folder or file of `model`: a path, or `owner/name[@revision][:file]` on the hub."""
    if Path(model).exists():
        return Path(model)
    repository, _, file = model.partition(":")
    repository, _, revision = repository.partition("@")
    at = {"repo_id": repository, "revision": revision or None}
    try:
        if file:
            return Path(hf_hub_download(filename=file, **at))
        folder = Path(snapshot_download(allow_patterns=["*.json", "*.jinja"], **at))
        chosen = read_config(folder).get("transformers_weights")
        usual = ["model*.safetensors", "weights*.safetensors"]
        patterns = weight_names(folder, chosen) if chosen else usual
        return Path(snapshot_download(allow_patterns=patterns, **at))
    except (OSError, ValueError) as error:
        raise InputError(f"{model} is neither a path nor a model on the hub: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def write_whole(path: Path, content: bytes) -> None:
    """Writes `path` so that a reader never sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    os.replace(partial, path)


def write_compact_json(path: Path, value: Any) -> None:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    write_whole(path, (text + "\n").encode())


def read_config(source: Path) -> Any:
    if not source.is_file():
        return read_json(source / "config.json")
    try:
        return gguf().read_config(source)
    except (KeyError, ValueError) as error:
        raise InputError(f"cannot read {source} as GGUF: {error!r}") from error


def weight_names(folder: Path, name: str) -> list[str]:
    """The files that the index `name` lists, or else that file alone."""
    if name.endswith(".index.json"):
        return sorted(set(read_json(folder / name)["weight_map"].values()))
    return [name]


def weight_files(folder: Path) -> list[Path]:
    """The files that `transformers` reads, or else those of early MLX."""
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} has adapter_config.json; merge the adapter or move it away")
    if chosen := read_config(folder).get("transformers_weights"):
        return [folder / name for name in weight_names(folder, chosen)]
    shards = weight_names(folder, INDEX) if (folder / INDEX).exists() else []
    if (folder / SINGLE).exists() and SINGLE not in shards:
        return [folder / SINGLE]
    # The index of another build may lie beside the shards.
    if not any((folder / name).exists() for name in shards):
        shards = sorted(path.name for path in folder.glob("model-*-of-*.safetensors")) or shards
    if files := [folder / name for name in shards] or sorted(folder.glob("weights*.safetensors")):
        return files
    raise InputError(f"{folder} holds no safetensors weights")


def stored_tensors(folder: Path) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each stored tensor's name, safetensors dtype and values, sorted by name."""
    files: list[Any] = [safe_open(path, "pt") for path in weight_files(folder)]
    homes = {name: file for file in files for name in list(file.keys())}
    for name in sorted(homes, key=str.encode):
        yield name, homes[name].get_slice(name).get_dtype(), homes[name].get_tensor(name)


def stored_values(source: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Each stored tensor's name and values. GGUF's blocks are widened."""
    if source.is_file():
        return gguf().stored_values(source)
    return ((name, tensor) for name, _, tensor in stored_tensors(source))


def stored_bytes(folder: Path) -> Iterator[tuple[str, str, list[int], Any]]:
    for name, dtype, tensor in stored_tensors(folder):
        yield name, dtype, list(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy().data


def weights_sha256(source: Path) -> str:
    """A hash of the tensors alone, so that sharding a checkpoint does not change it."""
    digest = hashlib.sha256()
    stored = gguf().stored_bytes(source) if source.is_file() else stored_bytes(source)
    for name, dtype, shape, content in stored:
        digest.update(f"{name} {dtype} {'x'.join(map(str, shape))}\n".encode())
        digest.update(content)
    return digest.hexdigest()


def dequantise(
    packed: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor, bits: int
) -> torch.Tensor:
    """The f32 values of an MLX affine matrix."""
    if bits not in (2, 3, 4, 5, 6, 8):
        raise InputError(f"{bits}-bit quantisation is not supported; 2 to 6 and 8 bits are")
    # Codes follow each other without gaps, so eight of them fill `bits` bytes.
    eights = packed.view(torch.uint8).reshape(-1, bits).int()
    eights = torch.nn.functional.pad(eights, (0, 1))
    byte, shift = torch.arange(8) * bits // 8, (torch.arange(8) * bits % 8).int()
    levels = ((eights[:, byte] | eights[:, byte + 1] << 8) >> shift) & ((1 << bits) - 1)
    groups = levels.reshape(*scales.shape, -1).float()
    return (groups * scales.float()[..., None] + biases.float()[..., None]).flatten(-2)


def dense_weights(folder: Path, quantization: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors in f32, with each quantised module widened."""
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in stored_values(folder)}
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        override = quantization.get(module)
        scheme = override if isinstance(override, dict) else quantization
        if "bits" not in scheme or scheme.get("mode", "affine") != "affine":
            raise InputError(f"config.json gives no affine quantisation for {module}")
        scales, biases = tensors.pop(f"{module}.scales"), tensors.pop(f"{module}.biases")
        weight = f"{module}.weight"
        tensors[weight] = dequantise(tensors[weight], scales, biases, scheme["bits"])
    return {name: it.float() for stored in tensors.items() for name, it in by_expert(*stored)}


def by_expert(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """A tensor as it is, or the experts that mlx-lm has stacked in it, under their own names."""
    block, is_stack, projection = name.removesuffix(".weight").partition(".switch_mlp.")
    if not is_stack:
        return [(name, tensor)]
    if block.endswith("block_sparse_moe"):
        projection = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
    return [(f"{block}.experts.{n}.{projection}.weight", it) for n, it in enumerate(tensor)]


def build_model(
    config: dict[str, Any], weights: dict[str, torch.Tensor], dtype: torch.dtype = torch.float32
) -> Any:
    """The `transformers` model of `config` over dense `weights`, with eager attention."""
    return from_pretrained(config, dtype, None, state_dict=dict(weights))


def from_pretrained(
    config: dict[str, Any], dtype: torch.dtype, folder: Path | None, **weights: Any
) -> Any:
    transformers.logging.disable_progress_bar()
    fields = {key: value for key, value in config.items() if not key.startswith("quantization")}
    if "model_type" not in fields:
        raise InputError("config.json has no model_type")
    # As `AutoConfig.from_pretrained` does, since Mistral's own class ignores the key.
    if fields["model_type"] == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    family: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)]
    model, report = family.from_pretrained(
        folder,
        config=parsed,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        **weights,
    )
    # `transformers` fills a missing tensor with random values, which would make wrong goldens.
    if report["missing_keys"]:
        raise InputError(f"the checkpoint lacks {', '.join(sorted(report['missing_keys']))}")
    return model.eval()


def load_model(source: Path, dtype: torch.dtype = torch.float32) -> Any:
    config = read_config(source)
    if source.is_file():
        return from_pretrained(config, dtype, source.parent, gguf_file=source.name)
    return build_model(config, dense_weights(source, config.get("quantization") or {}), dtype)


def load_tokenizer(source: Path) -> Any:
    """The checkpoint's tokenizer, or `None` when it has none."""
    if source.is_file():
        return gguf().load_tokenizer(source)
    if not (source / "tokenizer.json").exists():
        return None
    return trained_tokenizer.of_folder(source)
