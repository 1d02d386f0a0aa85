#!/usr/bin/env python3
"""Writes what `transformers` gives on the clean form of each case in tests/checkpoints.

A case also names the likely misreadings of its form, and the script stops unless each of them
moves a log-prob well past the tests' limit. So no case can pass by accident.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.mistral.modeling_mistral import apply_rotary_pos_emb

import checkpoint
import oracle
from architecture import Config, tensor_shapes

ROOT = Path(__file__).resolve().parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP = 5
STEPS = 6
# Four times the limit of the full precision class.
MISREADING_NATS = 0.2
# Where a test wants the very same tokens, the best one leads by this much at each step.
CLEAR_LEAD_NATS = 0.03

Case = dict[str, Any]


class Form:
    """A checkpoint in memory, with some fields of its config replaced."""

    def __init__(self, folder: Path | str, **fields: Any) -> None:
        self.folder = ROOT / "fixtures" / folder
        self.config: Config = checkpoint.read_json(self.folder / "config.json") | fields
        self.weights = checkpoint.dense_weights(self.folder, self.config.get("quantization", {}))

    def with_heads(self, heads: int, kv_heads: int, head_dim: int) -> "Form":
        """Cuts or repeats each tensor's values to fit, as `Form::with_heads` does in Rust."""
        self.config |= {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
        }
        for module, shape in tensor_shapes(self.config):
            values = self.weights[f"{module}.weight"].flatten()
            index = torch.arange(torch.Size(shape).numel()) % len(values)
            self.weights[f"{module}.weight"] = values[index].reshape(shape)
        return self

    def model(self, **fields: Any) -> Any:
        return checkpoint.build_model(self.config | fields, self.weights)

    def case(self, prompt: list[int], *misreadings: Config, steps: int = STEPS) -> Case:
        truth = oracle.greedy(self.model(), prompt, steps, TOP)
        for fields in misreadings:
            wrong = oracle.teacher_forced(self.model(**fields), prompt, truth["token_ids"])
            wrong = wrong.gather(1, torch.tensor(truth["top_ids"]))
            error = float((wrong - torch.tensor(truth["top_logprobs"])).abs().max())
            if error < MISREADING_NATS:
                raise SystemExit(f"{self.folder.name}: {fields} moves it by only {error:.3f} nats")
        return truth


def seeded_ids(length: int, seed: int = 0) -> list[int]:
    rng = random.Random(seed)
    return [3 + int(rng.random() * 317) for _ in range(length)]


def has_clear_leads(case: Case) -> bool:
    return all(step[0] - step[1] >= CLEAR_LEAD_NATS for step in case["top_logprobs"])


def family_cases() -> Iterator[tuple[str, Case]]:
    prompt = seeded_ids(40)
    windows = [{"sliding_window": window} for window in (7, 9, None)]
    yield "mistral", Form("tiny-mistral").case(prompt, *windows)
    no_window = Form("tiny-mistral-no-window")
    yield "mistral-no-window", no_window.case(prompt, {"rope_theta": 1e4}, {"sliding_window": 8})
    yield "llama", Form("tiny-llama").case(prompt, {"rms_norm_eps": 1e-6})
    window_in_use = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    yield "qwen3", Form("tiny-qwen3").case(prompt, window_in_use)
    yield "mistral-4bit", Form("tiny-mistral-4bit").case(prompt)

    tied = Form("tiny-mistral-4bit", tie_word_embeddings=True)
    tied.weights["model.embed_tokens.weight"] = tied.weights.pop("lm_head.weight")
    yield "mistral-4bit-tied", tied.case(prompt)

    own_head = Form("tiny-qwen3", tie_word_embeddings=False)
    own_head.weights["lm_head.weight"] = own_head.weights["model.embed_tokens.weight"].flip(0)
    yield "qwen3-reversed-head", own_head.case(prompt)

    for family, sizes in {
        "llama": [(4, 2, 32), (4, 4, 64)],
        "mistral": [(4, 2, 32), (4, 4, 64), (16, 8, 16)],
        "qwen3": [(2, 1, 128), (4, 4, 64), (64, 32, 16)],
    }.items():
        for heads, kv_heads, head_dim in sizes:
            form = Form(f"tiny-{family}").with_heads(heads, kv_heads, head_dim)
            yield f"{family}-heads-{heads}-{kv_heads}-{head_dim}", form.case(prompt)


def rope_cases() -> Iterator[tuple[str, Case]]:
    original = {"original_max_position_embeddings": 128}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yarn = {"rope_type": "yarn", "factor": 4.0} | original
    scalings: dict[str, tuple[Config, Config | None]] = {
        "linear": ({"rope_type": "linear", "factor": 4.0}, None),
        "llama3": (llama3 | original, None),
        "yarn": (yarn, yarn | {"attention_factor": 1.0}),
        "yarn-attention-factor": (yarn | {"attention_factor": 0.9}, yarn),
        "yarn-betas": (yarn | {"beta_fast": 8.0, "beta_slow": 2.0}, yarn),
        "yarn-mscale": (yarn | {"mscale": 0.5, "mscale_all_dim": 1.0}, yarn),
        "yarn-untruncated": (yarn | {"truncate": False}, yarn),
    }
    for name, (scaling, misreading) in scalings.items():
        form = Form("tiny-llama", rope_scaling=scaling, max_position_embeddings=512)
        case = form.case(seeded_ids(200), {"rope_scaling": misreading})
        yield f"rope-{name}", case | {"rope_scaling": scaling}


@torch.inference_mode()
def window_edge_prompt(model: Any, length: int, window: int) -> list[int]:
    """Seeded ids whose last token attends hard to the keys on both sides of the window's edge.

    Among thousands of random keys, one more or one fewer would not show.
    """
    layer, embedding = model.model.layers[0], model.model.embed_tokens.weight
    normed = layer.input_layernorm(embedding)

    def rotated(projection: Any, position: int) -> torch.Tensor:
        heads = projection(normed).view(len(normed), -1, 1, model.config.head_dim)
        cos, sin = model.model.rotary_emb(heads, torch.tensor([[position]]))
        return apply_rotary_pos_emb(heads, heads, cos, sin)[0][:, :, 0]

    def best_keys(position: int) -> Any:
        """For each last token: the best score of a key at `position`, and that key's token."""
        queries = rotated(layer.self_attn.q_proj, length - 1)
        keys = rotated(layer.self_attn.k_proj, position)
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
        return torch.einsum("qhd,khd->qkh", queries, keys).amax(-1).max(-1)

    oldest = length - window
    inside, outside = best_keys(oldest), best_keys(oldest - 1)
    last = int(torch.minimum(inside.values, outside.values).argmax())
    prompt = seeded_ids(length)
    prompt[oldest - 1 : oldest + 1] = [int(outside.indices[last]), int(inside.indices[last])]
    prompt[-1] = last
    return prompt


def window_cases() -> Iterator[tuple[str, Case]]:
    model = Form("tiny-mistral").model()
    sweeps = (oracle.greedy(model, [first], 80, TOP) for first in range(3, 320))
    yield "window-8-sweep", next(filter(has_clear_leads, sweeps))

    form = Form("tiny-mistral", sliding_window=4096)
    prompt = window_edge_prompt(model, 6000, 4096)
    yield "window-4096", form.case(prompt, {"sliding_window": 4095}, {"sliding_window": 4097})
    form = Form("tiny-mistral", sliding_window=None)
    yield "window-null", form.case(prompt, {"sliding_window": 4096})


def text_case(model: Any, tokenizer: Any, prompt: str, chat: bool, steps: int) -> Case:
    if chat:
        turns = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer.encode(prompt)
    case = oracle.greedy(model, ids, steps, TOP)
    text = tokenizer.decode(case["token_ids"], skip_special_tokens=True)
    return case | {"prompt": prompt, "text": text}


def text_cases() -> Iterator[tuple[str, Case]]:
    for family in ("mistral", "qwen3"):
        form = Form(f"tiny-{family}")
        model, tokenizer = form.model(), checkpoint.load_tokenizer(form.folder)
        for mode in ("plain", "chat"):
            prompt = " Is <Zürich> in 東京 & why? "
            yield f"{family}-{mode}", text_case(model, tokenizer, prompt, mode == "chat", STEPS)

    # These tokenizers have no token for a whole character beyond ASCII.
    def splits_a_character(case: Case) -> bool:
        return any(not char.isascii() and char != "\ufffd" for char in case["text"])

    tries = (text_case(model, tokenizer, f"Take {n}", False, 24) for n in range(1000))
    yield "qwen3-split-character", next(filter(splits_a_character, filter(has_clear_leads, tries)))


def smollm2_cases() -> Iterator[tuple[str, Case]]:
    folder = checkpoint.locate(SMOLLM2)
    tokenizer = checkpoint.load_tokenizer(folder)
    model = checkpoint.load_model(folder)
    for name, prompt in {"plain": "The capital of France is", "chat": "What is a tide?"}.items():
        case = text_case(model, tokenizer, prompt, name == "chat", 16)
        if not has_clear_leads(case):
            raise SystemExit(f"{prompt!r} leads to a near-tie")
        yield f"smollm2-{name}", case

    form = Form(folder, architectures=["MistralForCausalLM"], model_type="mistral")
    form.config["sliding_window"] = 32
    ids = tokenizer.encode(checkpoint.read_json(oracle.PROMPT_TEXTS)[-1])
    for length in (28, 33, 64, 150):
        case = form.case(ids[:length], {"sliding_window": 31}, {"sliding_window": 33}, steps=12)
        yield f"smollm2-window-32-after-{length}", case


def main() -> None:
    cases = {}
    for group in (family_cases, rope_cases, window_cases, text_cases, smollm2_cases):
        for name, case in group():
            print(name, flush=True)
            cases[name] = case
    expected = {"version": 1, "oracle_version": transformers.__version__, "cases": cases}
    checkpoint.write_compact_json(ROOT / "tests" / "checkpoints" / "expected.json", expected)


if __name__ == "__main__":
    main()
