#!/usr/bin/env python3
"""Writes what the oracle makes of small tokenizers and chat templates, for the tests."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

import trained_tokenizer

OUTPUT = Path(__file__).resolve().parent.parent / "models/src/text/expected.json"
SETTINGS, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
PROMPTS = [
    "a b",
    " a",
    "a</s>b <s> a",
    "a <|start|> b<|end|>a [b]",
    "a  12 e\u0301\n\nb",
    "<|endoftext|>a<eos>",
]
TEMPLATE = (
    "{{ bos_token }}a {{ messages[0].content }}{{ eos_token }}b{{ unk_token }}{{ end_token }}"
)
MESSAGES = [
    {"role": "system", "content": "é 1 < 2 & it's"},
    {"role": "user", "content": ' "😀"\t\\\n\x01\xa0 '},
]

Files = dict[str, dict[str, Any]]

TEMPLATES = [
    "{{ 'y' if messages | selectattr('role', 'eq', 'nobody') else 'n' }}{{ not [] | map('int') }}",
    "{{ {'b': 1, 'a': 2} | reverse | list }}{{ 'abc' | reverse }}{{ strftime_now('%Z|%z|%%z') }}",
    "{% for s in ['', ' ', 'a1', 'A B', '12', 'Ab', 'é '] %}{{ [s.isspace(), s.isdigit(), "
    "s.isalpha(), s.isalnum(), s.islower(), s.isupper(), s is lower, s is upper] }}{% endfor %}",
    '{% set s = "it\'s a-b c_d 3rd (éX)" %}{{ s | title }}|{{ s.title() }}|{{ s.capitalize() }}',
    "{% set s = 'a\\rb\\r\\n\\nc\\u2028d\\n' %}{{ s.splitlines() }}{{ s.splitlines(true) }}",
    "{% set s = ' a b  c ' %}{{ s.split() }}{{ s.split(none, 1) }}{{ s.split(' ', 2) }}",
    "{{ ['a', 'B'] | max }}{{ ['b', 'A', 'a'] | min }}{{ [3, 1.5] | min }}{{ [] | max }}",
    "{% for a in [7, -7, 7.5] %}{% for b in [2, -3, -0.5] %}{{ [a / b, a // b, a % b] }}"
    "{% endfor %}{% endfor %}{{ [1 < 2.5, true >= 1, 'a' > 'B', 1 < 2 <= 2, [1] < [1, 0]] }}",
    "{{ messages | tojson }}",
    "{{ messages | tojson(ensure_ascii=True) }}{{ 'é' | tojson(ensure_ascii=False) }}"
    "{{ 'é' | tojson(true) }}",
    "{{ {'z': [1, {}, [], {'y': none}], 'a': true, 3: 2.0} | tojson(indent=2) }}",
    "{{ {'z': [1], 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
    "{{ [1, [2]] | tojson(indent='\t') }}{{ [1] | tojson(indent=0) }}"
    "{{ [1, 2] | tojson(indent=none) }}",
    "{{ [1e-7, 1e16, 0.0001, 1.5e300, -3] | tojson }} {{ 1e-5 }} {{ 4 / 2 }}",
    "{{ messages }}|{{ messages[0] | string }}|{{ [none, true, 1.0, {'a': \"'\\\"\"}] }}|"
    "{{ none }}{{ missing }}",
    "{% for key, value in {'z': 1, 'a': 2}.items() %}{{ key }}{% endfor %}{{ messages[0] | list }}",
    "{% for key in dict(z=1, a=2) %}{{ key }}{% endfor %}{{ {'z': 1, 'a': 2}.values() | list }}",
    "{% if tools is iterable and tools | length > 0 %}tools{% endif %}{{ documents is none }}"
    "{{ tools is defined }}",
    "{% for v in [none, 'a', [], {}, 1, true, missing] %}"
    "{{ [v is iterable, v is sequence, v is mapping, v is string, v is number] }}{% endfor %}",
    "{{ missing | length }}{{ missing | items | list }}{{ missing | default('d') }}"
    "{{ messages[0].name | string }}",
    "{% set text = messages[0].content %}{{ text[text.find('<'):] }}{{ text.rfind('s') }}"
    "{{ text.find('?') }}",
    "{{ 'a-b-c'.rsplit('-', 1) }}{{ 'a-b'.split('-') }}{{ 'ab'.removeprefix('a') }}"
    "{{ 'ab'.removesuffix('b') }}",
    "{% for m in messages[::-1] %}\r\n  {%- generation %}{{ m['role'].title() }}"
    "{% endgeneration -%}\r  {% endfor %}\n",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% break %}"
    "{% endfor %}{{ ns.n }}",
    "{{ messages | selectattr('role', 'equalto', 'user') "
    "| map(attribute='content') | map('trim') | join(', ') }}",
    "{{ '\x1f a\u2003\x1c' | trim }}|{{ 'xax' | trim('x') }}|{{ none | trim }}{{ missing | trim }}",
    "{% for s in ['\x1d a \x1e', 'xyaxy'] %}"
    "{{ [s.strip(), s.lstrip(), s.rstrip(none), s.lstrip('yx'), s.rstrip('yx')] }}{% endfor %}",
    "{{ 'a\n\nb\n' | indent(2, true) }}|{{ 'a\nb' | indent(width=3) }}|{{ 'a\nb\n\n' | indent }}",
    "{{ messages | map(attribute='content') | map('escape') | join }}{{ '</a>' | e }}",
    "{{ ['a', 1e-5] ~ {'k': none} ~ missing ~ 2 }}{{ [['a'], {'b': 'c'}, 1e16] | join('|') }}",
    "{{ '%s %d' | format(['a'], 2) }}{{ '{} {x}'.format(['a'], x={'b': 1}) }}{{ ['a'] | upper }}"
    "{{ ['a'] | replace('a', ['b']) }}{{ 'aaa' | replace('a', 'b', 2) }}{{ 'ab'.count('') }}",
    "{{ (1, 'a') }}{{ (1,) }}{{ () }}{{ [(1, 2)] | tojson }}{{ (1, 2, 3)[1:] + (4,) * 2 }}"
    "{% set t = [1], [2] %}{{ t }}{{ [[1], (2)] }}{{ 'ab'.startswith(('x', 'a')) }}",
    "{{ {'b': 1, 'a': 2}.items() | list }}{{ {'b': 1, 'a': 2} | dictsort }}"
    "{{ {'a': 1} | items | first }}",
    "{% for x in [0.5, 1.5, 2.5, -0.5, 3] %}{{ x | round }} {% endfor %}{{ 2.675 | round(2) }} "
    "{{ 0.125 | round(precision=2) }} {{ 2.1 | round(0, 'ceil') }} "
    "{{ 2.19 | round(1, method='floor') }}",
    "{% for v in ['aébcd', [1, 2, 3, 4, 5]] %}"
    "{{ [v[1:], v[:-1], v[::-1], v[3:0:-2], v[-9:9:2], v[4:1], v[-2::-1], v[-1]] }}{% endfor %}",
    "{{ [1 + 2 * 3, (1 + 2) * 3, 1 + 0.5, true + 1, 7 // 2, 7 % 4, 2 ** 3, 1 - (2 - 3), -(1 + 1),"
    " 'ab' * 2, 2 * [1], 'a' * -1, 1 < 2 < 2, not (1 or 0), 0 or 1 and 2, (0 or 1) and 0,"
    " 'a' not in 'b', 1 if 0 else 2 if 0 else 3, 4 is divisibleby 2, 3 is not in [1]] }}",
    "{% macro f(a, b='\"}}') %}{{ a }}{{ b }}{{ caller(1) if caller }}{% endmacro %}{{ f(*[1]) }}"
    "{% call(x) f(b=2, a=3) %}<{{ x }}>{% endcall %}{% set s | upper %}a{% endset %}{{ s }}"
    "{% filter replace('a', 'b') | upper %}a{% endfilter %}{% with a = 1, b = 2 %}{{ a + b }}"
    "{% endwith %}{% raw %}{{ a }}{% endraw %}",
    "{% for a, (b, c) in [(1, (2, 3)), (4, (5, 6))] if a > 1 %}{{ b }}{{ loop.last }}{% endfor %}"
    "{% for x in [] %}{% else %}e{% endfor %}{% for x in [[[]], []] recursive %}({{ loop(x) }})"
    "{% endfor %}{% for x in [1, 1, 2] %}{% if not loop.changed(x) %}{% continue %}"
    "{% elif x == 1 %}a{% else %}b{% endif %}{% endfor %}",
    "{% set d = {'items': {'a': 1}} %}{{ d.items.a }}|{{ d['items'].a }}{{ {}.keys is defined }}"
    "{{ namespace(items=2).items }}{{ '<' | safe + '>' }}{{ '<' + '>' | e | e }}"
    "{{ '<' | safe ~ '>' }}",
]


def sentencepiece() -> Tokenizer:
    """In the layout of Llama 2, whose normaliser puts a space before each piece."""
    names = [
        "<unk>",
        "<s>",
        "</s>",
        "<0x0A>",
        "<0xCC>",
        "<0x81>",
        *"▁abe12<>/|[]s",
        "▁a",
        "▁b",
        "▁▁",
    ]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(names[:3])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer


def byte_level() -> Tokenizer:
    """It splits text otherwise than `GPT2Tokenizer` and `Qwen2Tokenizer` do."""
    names = [*"abe12<>/|[]sĠĊÌģÃ©", "Ġa", "Ġb", "ĠĠ", "12", "ĊĊ"]
    merges = [("Ġ", "a"), ("Ġ", "b"), ("Ġ", "Ġ"), ("1", "2"), ("Ċ", "Ċ")]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    steps = [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", rstrip=True, normalized=False)])
    return tokenizer


def variants(size: int) -> Iterator[Files]:
    """What may lie beside a `tokenizer.json` of `size` tokens."""
    markers = {
        size: {"content": "<|start|>", "special": True, "lstrip": True},
        size + 1: {"content": "<|end|>"},
    }
    yield {}
    yield {SETTINGS: {"legacy": True, "add_bos_token": False, "bos_token": None}}
    yield {SETTINGS: {"legacy": False, "add_prefix_space": False, "split_special_tokens": True}}
    yield {
        SETTINGS: {"add_prefix_space": True, "additional_special_tokens": ["<|end|>", "<|start|>"]}
    }
    yield {
        SETTINGS: {"added_tokens_decoder": markers, "eos_token": "<|end|>"},
        MAP: {"eos_token": "<s>"},
    }
    yield {
        SETTINGS: {"eos_token": "</s>"},
        MAP: {"eos_token": {"content": "<|end|>", "rstrip": True}},
    }
    yield {SETTINGS: {"eos_token": "</s>", "extra_special_tokens": {"end_token": "<|end|>"}}}
    yield {
        SETTINGS: {"eos_token": "<|end|>"},
        ADDED: {"<|start|>": size, "<|end|>": size + 1, "[b]": size + 5},
    }


def load(files: Files) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_text(json.dumps(content))
        return trained_tokenizer.of_folder(Path(folder))


def case(
    base: str, tokenizer: Tokenizer, model_type: str, declared: str | None, beside: Files
) -> dict[str, Any]:
    settings = {"chat_template": TEMPLATE, "tokenizer_class": declared, **beside.get(SETTINGS, {})}
    files = {**beside, SETTINGS: settings, "config.json": {"model_type": model_type}}
    loaded = load({**files, "tokenizer.json": json.loads(tokenizer.to_str())})
    ids = [loaded(prompt)["input_ids"] for prompt in PROMPTS]
    chat = loaded.apply_chat_template([{"role": "user", "content": "b"}], return_dict=True)[
        "input_ids"
    ]
    texts = loaded.batch_decode(ids, skip_special_tokens=True)
    return {
        "base": base,
        "files": files,
        "ids": ids,
        "texts": texts,
        "chat": chat,
        "eos": loaded.eos_token_id,
    }


def main() -> None:
    transformers.logging.set_verbosity_error()
    bases = {"sentencepiece": sentencepiece(), "byte-level": byte_level()}
    with_each_variant = [
        ("sentencepiece", "llama", "LlamaTokenizer"),
        ("sentencepiece", "mistral", "LlamaTokenizer"),
        ("sentencepiece", "gemma2", None),
        ("byte-level", "llama", "GPT2Tokenizer"),
        ("byte-level", "qwen3", "Qwen2TokenizerFast"),
    ]
    alone = [
        ("sentencepiece", "llama", None),
        ("sentencepiece", "phi3", "LlamaTokenizer"),
        ("byte-level", "llama", "LlamaTokenizerFast"),
        ("byte-level", "qwen2", "PreTrainedTokenizerFast"),
        ("byte-level", "qwen3", "PreTrainedTokenizerFast"),
        ("byte-level", "qwen3", None),
        ("byte-level", "gpt2", None),
    ]
    cases = [
        case(base, bases[base], model_type, declared, beside)
        for base, model_type, declared in with_each_variant + alone
        for beside in (
            [{}]
            if (base, model_type, declared) in alone
            else variants(bases[base].get_vocab_size())
        )
    ]
    tokenizers = {name: json.loads(tokenizer.to_str()) for name, tokenizer in bases.items()}
    renderer = load(
        {"tokenizer.json": tokenizers["byte-level"], "config.json": {"model_type": "mistral"}}
    )
    rendered = [
        (text, renderer.apply_chat_template(MESSAGES, chat_template=text, tokenize=False))
        for text in TEMPLATES
    ]
    document = {
        "transformers": transformers.__version__,
        "tokenizers": tokenizers,
        "prompts": PROMPTS,
        "cases": cases,
        "messages": [(message["role"], message["content"]) for message in MESSAGES],
        "templates": rendered,
    }
    OUTPUT.write_text(json.dumps(document, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
