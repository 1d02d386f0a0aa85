//! Writes a fixture as llama.cpp's converter would, for a test to reshape.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::command::Run;
use crate::expected::{FULL, case};
use crate::form::{CONFIG, Form, Tensor, Tensors};

pub const FILE: &str = "model.gguf";

const RENAMES: &str = "language_model.: model.layers:blk model.embed_tokens:token_embd model.norm:output_norm lm_head:output \
    input_layernorm:attn_norm post_attention_layernorm:ffn_norm self_attn.o_proj:attn_output self_attn.:attn_ \
    block_sparse_moe:mlp w1:gate w3:up w2:down mlp.gate.:ffn_gate_inp. mlp.:ffn_ _proj:";
/// The architectures for which the converter puts each pair that RoPE turns together.
const PAIRED: [&str; 4] = ["llama", "granite", "mistral3", "smollm3"];
const KEYS: &str = "max_position_embeddings:context_length num_hidden_layers:block_count hidden_size:embedding_length \
    intermediate_size:feed_forward_length num_attention_heads:attention.head_count rope_theta:rope.freq_base \
    num_key_value_heads:attention.head_count_kv head_dim:attention.key_length sliding_window:attention.sliding_window \
    rms_norm_eps:attention.layer_norm_rms_epsilon num_local_experts:expert_count num_experts:expert_count \
    n_routed_experts:expert_count top_k_experts:expert_used_count norm_eps:attention.layer_norm_rms_epsilon \
    num_experts_per_tok:expert_used_count moe_intermediate_size:expert_feed_forward_length";

fn pairs(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.split_whitespace().map(|pair| pair.split_once(':').unwrap())
}

#[derive(Clone)]
pub struct Gguf {
    pub metadata: BTreeMap<String, Value>,
    /// A dtype is ggml's name for a float type, or the number of any other.
    pub tensors: Tensors,
}

impl Gguf {
    pub fn of(form: Form) -> Self {
        let model_type = form.json(CONFIG)["model_type"].as_str().unwrap().to_owned();
        Self::named(form, &model_type.replace("mistral", "llama").replace("mixtral", "llama").replace('_', ""), "")
    }

    /// `renames`, each written as `THEIRS:OURS`, go before the usual ones. Those leave capitals alone, which are then made
    /// small.
    pub fn named(form: Form, family: &str, renames: &str) -> Self {
        let mut config = form.json(CONFIG);
        config.extend(config.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default());
        config.extend(config.get("rope_parameters").and_then(Value::as_object).cloned().unwrap_or_default());
        let stated = pairs(KEYS).filter(|(theirs, _)| config.get(*theirs).is_some_and(|value| !value.is_null()));
        let metadata = stated.map(|(theirs, ours)| (format!("{family}.{ours}"), config[theirs].clone())).collect();
        let convert = |(name, mut tensor): (String, Tensor)| {
            if PAIRED.contains(&family) && (name.contains("q_proj") || name.contains("k_proj")) {
                let heads = if name.contains("q_proj") { "num_attention_heads" } else { "num_key_value_heads" };
                let half = tensor.shape[0] / config[heads].as_u64().unwrap() as usize / 2;
                let rows: Vec<_> = tensor.bytes.chunks(tensor.bytes.len() / tensor.shape[0]).collect();
                let paired = rows.chunks(2 * half).flat_map(|head| (0..half).flat_map(|i| [head[i], head[half + i]]));
                tensor.bytes = paired.flatten().copied().collect();
            }
            (
                pairs(renames)
                    .chain(pairs(RENAMES))
                    .fold(name, |name, (theirs, ours)| name.replace(theirs, ours))
                    .to_lowercase(),
                tensor,
            )
        };
        let gguf = Self {
            metadata,
            tensors: stack_experts(form.tensors().into_iter().filter(|(name, _)| !name.contains("vis")).map(convert)),
        };
        let gguf = gguf.set(json!({"general.architecture": family}));
        if form.path("tokenizer.json").exists() { gguf.with_tokenizer(&form) } else { gguf }
    }

    fn with_tokenizer(self, form: &Form) -> Self {
        let (tokenizer, settings) = (form.json("tokenizer.json"), form.json("tokenizer_config.json"));
        let mut tokens: Vec<_> = tokenizer["model"]["vocab"].as_object().unwrap().iter().collect();
        tokens.sort_by_key(|(_, id)| id.as_u64());
        let joined = |pair: &Value| format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
        let template_file = || json!(String::from_utf8(form.read("chat_template.jinja")).unwrap());
        self.set(json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": Vec::from_iter(tokens.iter().map(|(token, _)| token)),
            "tokenizer.ggml.token_type": Vec::from_iter((0..tokens.len()).map(|id| if id < 3 { 3 } else { 1 })),
            "tokenizer.ggml.merges": Vec::from_iter(tokenizer["model"]["merges"].as_array().unwrap().iter().map(joined)),
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.eos_token_id": 2,
            "tokenizer.ggml.add_bos_token": settings.contains_key("bos_token"),
            "tokenizer.chat_template": settings.get("chat_template").cloned().unwrap_or_else(template_file),
        }))
    }

    /// Adds or replaces keys. A `null` takes one out.
    pub fn set(mut self, fields: Value) -> Self {
        self.metadata.extend(fields.as_object().unwrap().clone());
        self.metadata.retain(|_, value| !value.is_null());
        self
    }

    pub fn put(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self.metadata.get("general.alignment").map_or(32, |bytes| bytes.as_u64().unwrap() as usize);
        let counts = [self.tensors.len(), self.metadata.len()].map(long).concat();
        let (mut file, mut data) = ([b"GGUF", &3u32.to_le_bytes()[..], &counts].concat(), Vec::new());
        for (key, value) in &self.metadata {
            let (kind, bytes) = encode(value);
            file.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        for (name, Tensor { dtype, shape, bytes }) in &self.tensors {
            let floats = [("F32", 0), ("F16", 1), ("BF16", 30)];
            let kind: u32 = floats.iter().find(|it| it.0 == dtype).map_or_else(|| dtype.parse().unwrap(), |it| it.1);
            file.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            file.extend(shape.iter().rev().copied().flat_map(long).chain(kind.to_le_bytes()).chain(long(data.len())));
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(alignment), 0);
        }
        file.resize(file.len().next_multiple_of(alignment), 0);
        [file, data].concat()
    }

    pub fn with_run<T>(&self, work: impl FnOnce(Run) -> T) -> T {
        let folder = Form::empty().write(FILE, self.bytes());
        work(Run::new(folder.path(FILE)))
    }

    /// Checks that it gives what `transformers` gave for the case `name`, on the safetensors.
    pub fn assert_gives(&self, name: &str) {
        self.with_run(|run| case(name).check(run, FULL));
    }

    pub fn assert_refused(&self, causes: &[&str]) {
        self.with_run(|run| run.args(&["--prompt", "Hello"]).steps(1).assert_refused(&[causes, &[FILE]].concat()));
    }
}

/// What the converter does to some families.
impl Gguf {
    /// Adds keys of its architecture.
    pub fn with(self, keys: Value) -> Self {
        let family = self.metadata["general.architecture"].as_str().unwrap().to_owned();
        self.set(
            keys.as_object().unwrap().iter().map(|(key, value)| (format!("{family}.{key}"), value.clone())).collect(),
        )
    }

    pub fn map(mut self, chosen: impl Fn(&str) -> bool, change: fn(f32) -> f32) -> Self {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| chosen(name)) {
            *tensor = Tensor::new("F32", &tensor.shape, tensor.values().into_iter().map(change));
        }
        self
    }

    /// Puts the rows of these modules into one, in each layer that has them.
    pub fn joined(mut self, modules: &[&str], whole: &str) -> Self {
        let first = format!(".{}.", modules[0]);
        for name in Vec::from_iter(self.tensors.keys().filter(|name| name.contains(&first)).cloned()) {
            let mut take = |module: &&str| self.tensors.remove(&name.replace(&first, &format!(".{module}."))).unwrap();
            let parts = Vec::from_iter(modules.iter().map(&mut take));
            let mut joined = parts[0].clone();
            joined.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
            joined.bytes = parts.into_iter().flat_map(|part| part.bytes).collect();
            self.tensors.insert(name.replace(&first, &format!(".{whole}.")), joined);
        }
        self
    }

    /// Reorders the rows, or with `last` the columns, of each tensor whose name has `part`. `from` gives the old index
    /// of each.
    pub fn reordered(mut self, part: &str, last: bool, from: impl Fn(usize) -> usize) -> Self {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
            let values =
                Vec::from_iter(tensor.bytes.chunks(tensor.bytes.len() / tensor.shape.iter().product::<usize>()));
            let row: usize = tensor.shape[1..].iter().product();
            let old = |at: usize| if last { at / row * row + from(at % row) } else { from(at / row) * row + at % row };
            tensor.bytes = (0..values.len()).flat_map(|at| values[old(at)]).copied().collect();
        }
        self
    }

    /// Drops the dimensions of 1 from each tensor whose name has `part`.
    pub fn squeezed(mut self, part: &str) -> Self {
        let chosen = self.tensors.iter_mut().filter(|(name, _)| name.contains(part));
        chosen.for_each(|(_, tensor)| tensor.shape.retain(|&dim| dim > 1));
        self
    }
}

/// The code of `value` in [`q8_0`].
pub fn code(value: f32) -> i8 {
    (value * 128.0).round() as i8
}

/// In Q8_0, with each block's scale at 1/128.
pub fn q8_0(tensor: &Tensor) -> Tensor {
    let scale = half::f16::from_f32(1.0 / 128.0).to_le_bytes();
    let block = |values: &[f32]| Vec::from_iter(scale.into_iter().chain(values.iter().map(|&value| code(value) as u8)));
    Tensor {
        dtype: "8".to_owned(),
        shape: tensor.shape.clone(),
        bytes: tensor.values().chunks(32).flat_map(block).collect(),
    }
}

/// Joins each `blk.0.ffn_experts.N.up.weight`, of which there are ten at most, into `blk.0.ffn_up_exps.weight`.
fn stack_experts(tensors: impl Iterator<Item = (String, Tensor)>) -> Tensors {
    let mut all = Tensors::new();
    for (name, tensor) in tensors {
        if let ["blk", layer, "ffn_experts", _, module, _] = name.split('.').collect::<Vec<_>>()[..] {
            let empty = Tensor { shape: [&[0], &tensor.shape[..]].concat(), bytes: Vec::new(), dtype: tensor.dtype };
            let stack = all.entry(format!("blk.{layer}.ffn_{module}_exps.weight")).or_insert(empty);
            stack.shape[0] += 1;
            stack.bytes.extend(tensor.bytes);
        } else {
            all.insert(name, tensor);
        }
    }
    all
}

fn long(value: usize) -> [u8; 8] {
    (value as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&long(text.len()), text.as_bytes()].concat()
}

/// A value's type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let head = encode(&items[0]).0.to_le_bytes().into_iter().chain(long(items.len()));
            (9, head.chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        number => match number.as_i64() {
            Some(whole) => (if whole < 0 { 5 } else { 4 }, (whole as u32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}
