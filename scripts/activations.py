"""Samples what goes into and comes out of each module of a `transformers` model.

`opsel diff --goldens` compares a model with these samples. docs/goldens.md gives the format.
"""

import random
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers

import wrappers

FORMAT_VERSION = 1
ROWS = 8
COLUMNS = 16
# Values are stored as whole multiples of this share of their row's scale.
UNIT = 1e-4
# The features that share a scale when activations are rounded to 8 bits.
GROUP = 32
# Models hand their convolutions to this function, and never call those modules themselves.
CONVOLVE = "causal_conv1d_forward"


@dataclass
class Sample:
    """Some columns of an activation, for every token."""

    width: int
    values: torch.Tensor
    # The root mean square of each whole row, or of its sampled part where that is larger.
    scales: torch.Tensor


# A module's name, and "input" or "output".
Place = tuple[str, str]


def columns(width: int) -> list[int]:
    rng = random.Random(width)
    return sorted(sorted(range(width), key=lambda _: rng.random())[:COLUMNS])


def sample(value: Any, tokens: int) -> Sample | None:
    """`None` unless `value` holds floats for each token, as ids and one expert's rows do not."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return None
    if value.dim() == 2 and len(value) % tokens == 0:
        # A gated norm takes a row for each head of each token.
        value = value.reshape(tokens, -1)
    if tokens not in value.shape[:-1]:
        return None
    rows = value.movedim(value.shape.index(tokens), 0).reshape(tokens, -1)
    values = rows[:, columns(rows.shape[1])].double()
    scales = torch.maximum(rows.square().mean(1), values.square().mean(1)).sqrt()
    return Sample(rows.shape[1], values, torch.where(scales > 0, scales, 1.0))


def find_layers(model: Any) -> list[str]:
    """The names of the decoder's layers, which are the items of its outermost list."""
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and module in inside:
            return [f"{name}.{index}" for index in range(len(module))]
    return []


def weighted_modules(model: Any) -> dict[str, Any]:
    """The modules that own weights. One expert of a list sees only some tokens, so it is none."""
    return {
        name: module
        for name, module in model.named_modules()
        if list(module.parameters(recurse=False)) and not re.search(r"experts\.\d", name)
    }


def holds_weighted(module: Any) -> bool:
    """Such a module is sampled through those that it holds, and so are its own tensors."""
    return any(list(child.parameters()) for child in module.children())


def round_to_8_bits(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Rounds a projection's input as `Matmul` may beside a quantised weight."""
    if inputs[0].shape[-1] % GROUP:
        return inputs[0]
    groups = inputs[0].unflatten(-1, (-1, GROUP))
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / step).round() * step).flatten(-2)


@torch.inference_mode()
def trace(
    model: Any, prompt: list[int], kv: torch.dtype, outputs: torch.dtype, packed: bool = False
) -> dict[Place, Sample]:
    """Samples the layers and the modules that own weights, in the order that they finish.

    Keys and values are rounded to `kv`, and those modules' results to `outputs`. With `packed`,
    the input of each projection is rounded to 8 bits.
    """
    layers = find_layers(model)
    weighted = {name: it for name, it in weighted_modules(model).items() if not holds_weighted(it)}
    names = {module: name for name, module in weighted.items()}
    samples: dict[Place, Sample] = {}

    def look(name: str, _: Any, inputs: Any, named: dict[str, Any], output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            output = output.to(outputs).float()
        seen = {"input": inputs[0] if inputs else named.get("hidden_states"), "output": output}
        if name in layers:
            del seen["input"]
        # What a router's tuple holds differs from family to family, so it is left out.
        if isinstance(output, tuple) and name in layers:
            seen["output"] = output[0]
        for side, value in seen.items():
            if found := sample(value, len(prompt)):
                samples.setdefault((name, side), found)
        return output

    def convolve(plain: Any, module: Any, x: torch.Tensor, *rest: Any, **named: Any) -> Any:
        return look(names[module], module, (x.mT,), {}, plain(module, x, *rest, **named).mT).mT

    cache = transformers.DynamicCache(config=model.config)
    store = cache.update
    cache.update = lambda keys, values, *rest, **named: store(
        keys.to(kv).float(), values.to(kv).float(), *rest, **named
    )
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in layers or name in weighted:
                hook = module.register_forward_hook(partial(look, name), with_kwargs=True)
                hooks.enter_context(hook)
            if packed and isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(round_to_8_bits))
        source = sys.modules[type(model.get_decoder()).__module__]
        if plain := getattr(source, CONVOLVE, None):
            hooks.enter_context(patch.object(source, CONVOLVE, partial(convolve, plain)))
        logits = model(torch.tensor([prompt]), cache=cache, use_cache=True).logits
    look("logits", None, (), {}, logits)
    return samples


def stored_names(model: Any, stored: Iterable[tuple[str, torch.Tensor]]) -> dict[int, list[str]]:
    """The checkpoint's names for each parameter, by its `id`. A tied one may have two."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names: dict[int, list[str]] = {}
    renamed = []
    for name, tensor in stored:
        spellings = (name, f"{model.base_model_prefix}.{name}", wrappers.text_name(name))
        same = [parameters[spelling] for spelling in spellings if spelling in parameters]
        if same:
            names.setdefault(id(same[0]), []).append(name)
        else:
            renamed.append((name, tensor))
    # `transformers` renames some tensors as it loads them, such as Mixtral's router.
    for parameter in [p for p in model.parameters() if id(p) not in names]:
        alike = ((name, tensor) for name, tensor in renamed if tensor.shape == parameter.shape)
        names[id(parameter)] = [name for name, it in alike if torch.equal(it.float(), parameter)]
    return names


def noise(exact: Sample, rounded: Sample) -> float:
    """The error that nine rows in ten stay under."""
    errors = (rounded.values - exact.values).square().mean(1).sqrt() / exact.scales
    return float(f"{errors.nan_to_num(1.0, 1.0).quantile(0.9):.2g}")


def left_out(model: Any, recorded: dict[str, Any]) -> list[str]:
    """The modules with weights that have no sample, with `N` for the number of a layer."""
    leaves = {name for name, it in weighted_modules(model).items() if not holds_weighted(it)}
    missing = leaves - {module["name"] for module in recorded["modules"]}
    return sorted({re.sub(r"\.\d+\b", ".N", name) for name in missing})


def record(
    model: Any, prompt: list[int], names: dict[int, list[str]], packed: bool
) -> dict[str, Any]:
    """The samples of one prompt, given the `stored_names`. `packed` weights add noise."""
    exact = trace(model, prompt, torch.float32, torch.float32)
    full = trace(model, prompt, torch.float16, torch.float32)
    reduced = trace(model, prompt, torch.bfloat16, torch.bfloat16, packed)
    rows = sorted({max((index + 1) * len(prompt) // ROWS - 1, 0) for index in range(ROWS)})

    samples: list[dict[str, Any]] = []
    # One module's output is often the next one's input, and is then stored once.
    numbers: dict[bytes, int] = {}
    sides: dict[str, dict[str, int]] = {}
    for place, found in exact.items():
        number = numbers.setdefault(found.values.numpy().tobytes(), len(samples))
        sides.setdefault(place[0], {})[place[1]] = number
        if number == len(samples):
            scales = [float(f"{scale:.4g}") for scale in found.scales[rows].tolist()]
            units = found.values[rows] / torch.tensor(scales).double()[:, None] / UNIT
            samples.append(
                {
                    "width": found.width,
                    "noise": {
                        "full": noise(found, full.get(place, found)),
                        "reduced": noise(found, reduced.get(place, found)),
                    },
                    "scales": scales,
                    "values": units.round().long().tolist(),
                }
            )

    logits = sides.pop("logits")["output"]
    layers = find_layers(model)

    def describe(name: str) -> dict[str, Any]:
        around = (i for i, layer in enumerate(layers) if f"{name}.".startswith(f"{layer}."))
        parameters = model.get_submodule(name).parameters(recurse=False)
        tensors = [tensor for parameter in parameters for tensor in names.get(id(parameter), [])]
        return {"name": name, "layer": next(around, None), "tensors": tensors} | sides[name]

    return {
        "prompt_ids": prompt,
        "rows": rows,
        "columns": {width: columns(width) for width in sorted({s["width"] for s in samples})},
        "modules": [describe(name) for name in sides],
        "logits": logits,
        "samples": samples,
    }
