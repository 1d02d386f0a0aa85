//! What a kind of tokenizer does around its merges, which GGUF only names.

use opsel_ops::Result;
use serde_json::{Value, json};

use crate::files::Config;

const PRE: &str = "tokenizer.ggml.pre";

/// The JSON parts are as `tokenizer.json` writes them.
pub(super) struct Scheme {
    pub pre_tokenizer: Value,
    pub decoder: Value,
    pub prefers_whole_words: bool,
    /// Unless the file says otherwise.
    pub adds_bos: bool,
}

impl Scheme {
    pub fn sentence_piece(meta: &Config) -> Result<Self> {
        let prefixed = meta.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let prepend = if prefixed { "first" } else { "never" };
        Ok(Self {
            pre_tokenizer: json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false}),
            decoder: json!({"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": u8::from(prefixed), "stop": 0},
            ]}),
            prefers_whole_words: false,
            adds_bos: true,
        })
    }

    /// The file gives only a name for the way that text is cut into words.
    pub fn byte_level(file: &str, meta: &Config) -> Result<Self> {
        let bytes =
            |regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": regex});
        let split = |words: &str, digits: &str, after_signs: &str| {
            let regex =
                format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            let split = json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
            vec![split, bytes(false)]
        };
        let (lead, upper, lower) =
            (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        let words = format!(r"{ending}|{lead}\p{{L}}+");
        let cased_words = format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*");
        // Llama 3 and Tekken are tiktoken's vocabularies, in which a word that is a token is never merged.
        let (steps, is_tiktoken) = match meta.get::<String>(PRE)?.as_deref() {
            Some("llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "pixtral" | "midm-2.0") => {
                (split(&words, "{1,3}", ""), true)
            }
            Some("tekken") => (split(&cased_words, "", "/"), true),
            Some("smaug-bpe" | "dbrx") => (split(&words, "{1,3}", ""), false),
            Some("gpt-4o" | "kanana2") => (split(&format!("(?:{cased_words}){ending}?"), "{1,3}", "/"), false),
            Some("qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "megrez") => (split(&words, "", ""), false),
            // llama.cpp first cuts off each digit for the last three, and `transformers` does not.
            Some("gpt-2" | "olmo" | "smollm" | "starcoder" | "refact") => (vec![bytes(true)], false),
            None | Some("default") => {
                tracing::warn!("{file}: `{PRE}` does not say how to cut text into words; GPT-2's way is used");
                (vec![bytes(true)], false)
            }
            Some(other) => {
                let problem = format!("is {other:?}, a way to cut text into words that is not supported");
                return Err(meta.error(PRE, problem));
            }
        };
        Ok(Self {
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
            decoder: bytes(true),
            prefers_whole_words: is_tiktoken,
            adds_bos: is_tiktoken,
        })
    }
}
