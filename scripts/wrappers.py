"""Takes the text model out of a multimodal checkpoint. Text never passes the other parts."""

import copy
from pathlib import Path
from typing import Any

import transformers

import checkpoint
import mlx_layouts
import scaled_floats
from checkpoint import InputError

# What a wrapper puts before a text model's names, and what that model alone has there.
PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
# Types that `transformers` runs under another name.
ALIASES = {"kimi_k2": "deepseek_v3"}


def text_name(name: str) -> str:
    """What the text model alone calls a tensor of its wrapper."""
    for prefix, own in PREFIXES.items():
        if name.startswith(prefix):
            return own + name.removeprefix(prefix)
    return name


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the text model. It is the wrapper that says whether the head is tied."""
    family = config.get("model_type")
    if family is None:
        raise InputError("config.json has no model_type")
    if ALIASES.get(family, family) not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no model_type {family!r}")
    if "text_config" not in config:
        return config | {"model_type": ALIASES.get(family, family)}
    wrapper = transformers.AutoConfig.for_model(
        family, text_config=copy.deepcopy(config["text_config"])
    )
    stated = (it.get("tie_word_embeddings") for it in (config, config["text_config"]))
    tied = next((it for it in stated if it is not None), wrapper.tie_word_embeddings)
    own = {"model_type": wrapper.text_config.model_type, "tie_word_embeddings": tied}
    return dict(config["text_config"]) | own


def text_parts(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the dense weights of the model that gives the logits of text."""
    config = checkpoint.read_config(folder)
    text = text_config(config)
    weights = checkpoint.dense_weights(folder, config.get("quantization") or {})
    weights = scaled_floats.widen(weights, config.get("quantization_config") or {})
    if "text_config" in config:
        named = ((name, text_name(name)) for name in weights)
        weights = {new: weights[old] for old, new in named if new != old or "lm_head" in old}
    return text, mlx_layouts.restore(weights)


def load_text_model(source: Path) -> Any:
    """That model in `transformers`, in f32."""
    if source.is_file():
        return checkpoint.load_model(source)
    return checkpoint.build_model(*text_parts(source))
