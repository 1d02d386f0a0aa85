"""Tokenizers that give the ids which a model was trained on. See docs/text.md.

`AutoTokenizer` builds parts of a tokenizer anew from its class, and so drops some of its rules.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

LLAMA3, TEKKEN = GGUF_PRE_TOKENIZER_SPLITS["llama3"], GGUF_PRE_TOKENIZER_SPLITS["tekken"]
MISTRALS = ("mistral", "ministral", "pixtral", "voxtral")
NAMED = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token")
# The values of `tokenizer.ggml.pre` whose cuts `transformers` knows, or are GPT-2's.
KNOWN_CUTS = {*GGUF_PRE_TOKENIZER_SPLITS, "gpt-2", "phi-2", "olmo", "mpt", "gemma4"}
DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}


def edited(part: Any, tekken: bool, prefix: bool | None) -> Any:
    """A part of `tokenizer.json`, with Tekken's pattern, and with or without a leading space."""
    if isinstance(part, list):
        dropped = ("Prepend", "Strip") if prefix is False else ()
        return [edited(step, tekken, prefix) for step in part if step["type"] not in dropped]
    if not isinstance(part, dict):
        return TEKKEN if tekken and part == LLAMA3 else part
    if prefix is False and part.get("type") == "Metaspace":
        return part | {"prepend_scheme": "never"}
    if prefix is True and part.get("type") == "ByteLevel":
        return part | {"add_prefix_space": True}
    return {key: edited(value, tekken, prefix) for key, value in part.items()}


def of_folder(folder: Path) -> Any:
    """The folder's own `tokenizer.json`, with the special tokens that its class names."""
    usual = transformers.AutoTokenizer.from_pretrained(folder)
    named = {name: token for name in NAMED if (token := getattr(usual, name))}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **named)

    vocabulary = tokenizer.get_vocab()
    is_mistral = read(folder / "config.json").get("model_type", "").startswith(MISTRALS)
    tekken = (is_mistral or "<SPECIAL_999>" in vocabulary) and "999" not in vocabulary
    stated = (type(usual).__name__, read(folder / "tokenizer_config.json").get("add_prefix_space"))
    prefix = {("LlamaTokenizer", False): False, ("GPT2Tokenizer", True): True}.get(stated)
    file, stages = read(folder / "tokenizer.json"), ("normalizer", "pre_tokenizer", "decoder")
    file |= {stage: edited(file.get(stage), tekken, prefix) for stage in stages}
    own = Tokenizer.from_str(json.dumps(file))
    for stage in stages:
        setattr(tokenizer.backend_tokenizer, stage, getattr(own, stage))
    return tokenizer


def of_gguf(path: Path, model: str, cuts: str | None, adds_space: bool) -> Any:
    """The file's tokenizer as llama.cpp runs it, or `None` if `transformers` lacks its cuts."""
    if model == "gpt2" and cuts not in KNOWN_CUTS and cuts not in DIGITS_FIRST:
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    backend = tokenizer.backend_tokenizer
    if model == "llama":
        prefix = [normalizers.Prepend("▁")] if adds_space else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    elif cuts == "pixtral" or cuts in DIGITS_FIRST:
        first = pre_tokenizers.Split(Regex(TEKKEN if cuts == "pixtral" else r"\p{N}"), "isolated")
        rest = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=cuts != "pixtral")
        backend.pre_tokenizer = pre_tokenizers.Sequence([first, rest])
    return tokenizer
