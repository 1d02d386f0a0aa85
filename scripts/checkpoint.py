"""Reads a checkpoint the way the oracle needs it: found, hashed, and loaded in f32."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open


class InputError(Exception):
    """Bad input. The message names the cause."""


def locate(model: str) -> Path:
    """The folder of `model`, which is a folder or a Hugging Face id."""
    if Path(model).is_dir():
        return Path(model)
    try:
        patterns = ["*.json", "*.jinja", "model*.safetensors", "weights*.safetensors"]
        return Path(snapshot_download(model, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(f"{model} is neither a folder nor a model on the hub: {error}") from error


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


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if files := sorted(folder.glob("weights*.safetensors")):
        return files
    raise InputError(f"{folder} holds no safetensors weights")


def stored_tensors(folder: Path) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each stored tensor's name, safetensors dtype and values, sorted by name."""
    files: list[Any] = [safe_open(path, "pt") for path in weight_files(folder)]
    homes = {name: file for file in files for name in list(file.keys())}
    for name in sorted(homes, key=str.encode):
        yield name, homes[name].get_slice(name).get_dtype(), homes[name].get_tensor(name)


def weights_sha256(folder: Path) -> str:
    """A hash of the tensors alone, so that sharding a checkpoint does not change it."""
    digest = hashlib.sha256()
    for name, dtype, tensor in stored_tensors(folder):
        digest.update(f"{name} {dtype} {'x'.join(map(str, tensor.shape))}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def dequantise(
    packed: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor, bits: int
) -> torch.Tensor:
    """The f32 values of an MLX affine matrix."""
    if bits not in (2, 4, 8):
        raise InputError(f"{bits}-bit quantisation is not supported; 2, 4 and 8 bits are")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    levels = (packed.view(torch.uint8)[..., None] >> shifts) & ((1 << bits) - 1)
    groups = levels.reshape(*scales.shape, -1).float()
    return (groups * scales.float()[..., None] + biases.float()[..., None]).flatten(1)


def dense_weights(folder: Path, quantization: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors in f32, with each quantised module widened."""
    tensors = {name: tensor for name, _, tensor in stored_tensors(folder)}
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        override = quantization.get(module)
        scheme = override if isinstance(override, dict) else quantization
        if "bits" not in scheme or scheme.get("mode", "affine") != "affine":
            raise InputError(f"config.json gives no affine quantisation for {module}")
        scales, biases = tensors.pop(f"{module}.scales"), tensors.pop(f"{module}.biases")
        weight = f"{module}.weight"
        tensors[weight] = dequantise(tensors[weight], scales, biases, scheme["bits"])
    return {name: tensor.float() for name, tensor in tensors.items()}


def build_model(
    config: dict[str, Any], weights: dict[str, torch.Tensor], dtype: torch.dtype = torch.float32
) -> Any:
    """The `transformers` model of `config` over dense `weights`, with eager attention."""
    transformers.logging.disable_progress_bar()
    fields = {key: value for key, value in config.items() if not key.startswith("quantization")}
    if "model_type" not in fields:
        raise InputError("config.json has no model_type")
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    family: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)]
    model, report = family.from_pretrained(
        None,
        config=parsed,
        state_dict=dict(weights),
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
    )
    # `transformers` fills a missing tensor with random values, which would make wrong goldens.
    if report["missing_keys"]:
        raise InputError(f"the checkpoint lacks {', '.join(sorted(report['missing_keys']))}")
    return model.eval()


def load_model(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    config = read_json(folder / "config.json")
    return build_model(config, dense_weights(folder, config.get("quantization") or {}), dtype)


def load_tokenizer(folder: Path) -> Any:
    """The checkpoint's tokenizer, or `None` when it has none."""
    if not (folder / "tokenizer.json").exists():
        return None
    return transformers.AutoTokenizer.from_pretrained(folder)
