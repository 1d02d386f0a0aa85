//! A copy of a fixture that a test reshapes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::command::Run;
use crate::expected::{FULL, case};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: &str, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let values = values.into_iter().take(shape.iter().product());
        let bytes = match dtype {
            "F32" => values.flat_map(f32::to_le_bytes).collect(),
            "F16" => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            "BF16" => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            other => panic!("{other} is not a float dtype"),
        };
        Self { dtype: dtype.to_owned(), shape: shape.to_vec(), bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        assert_eq!(self.dtype, "BF16");
        self.bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect()
    }

    pub fn cast(&self, dtype: &str) -> Self {
        Self::new(dtype, &self.shape, self.values())
    }
}

/// A safetensors file whose data starts `misalignment` bytes past a multiple of 8.
pub fn serialise(tensors: &Tensors, misalignment: usize) -> Vec<u8> {
    let mut entries = Map::new();
    let mut data = Vec::new();
    for (name, Tensor { dtype, shape, bytes }) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        entries.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    }
    let mut header = serde_json::to_vec(&entries).unwrap();
    header.resize(header.len().next_multiple_of(8) + misalignment, b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

pub struct Form(TempDir);

impl Form {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A copy of `fixtures/tiny-NAME`.
    pub fn of(name: &str) -> Self {
        let form = Self::empty();
        for entry in fs::read_dir(format!("{}/fixtures/tiny-{name}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
            let entry = entry.unwrap();
            fs::write(form.folder().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        form
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder().join(file)
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub fn write(self, file: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), content).unwrap();
        self
    }

    pub fn delete(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn rename(self, from: &str, to: &str) -> Self {
        fs::rename(self.path(from), self.path(to)).unwrap();
        self
    }

    /// Cuts a file short, or extends it with zeros that take no room on disk.
    pub fn resize(self, file: &str, length: u64) -> Self {
        fs::File::options().write(true).open(self.path(file)).unwrap().set_len(length).unwrap();
        self
    }

    pub fn edit_text(self, file: &str, edit: impl FnOnce(&str) -> String) -> Self {
        let before = String::from_utf8(self.read(file)).unwrap();
        let after = edit(&before);
        assert_ne!(before, after, "the edit left {file} as it was");
        self.write(file, after)
    }

    pub fn json(&self, file: &str) -> Map<String, Value> {
        serde_json::from_slice(&self.read(file)).unwrap()
    }

    pub fn edit_json(self, file: &str, edit: impl FnOnce(&mut Map<String, Value>)) -> Self {
        let mut fields = self.json(file);
        edit(&mut fields);
        self.write(file, serde_json::to_vec_pretty(&fields).unwrap())
    }

    /// Adds or replaces fields of the config.
    pub fn set(self, fields: Value) -> Self {
        self.edit_json(CONFIG, |config| config.extend(fields.as_object().unwrap().clone()))
    }

    /// Takes a field out of the config.
    pub fn unset(self, key: &str) -> Self {
        self.edit_json(CONFIG, |config| assert!(config.remove(key).is_some(), "the config has no {key}"))
    }

    pub fn tensors(&self) -> Tensors {
        let file = self.read(WEIGHTS);
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut entries: Map<String, Value> = serde_json::from_slice(header).unwrap();
        entries.remove("__metadata__");
        let tensor = |entry: &Value| {
            let sizes = |key: &str| serde_json::from_value::<Vec<usize>>(entry[key].clone()).unwrap();
            let offsets = sizes("data_offsets");
            let dtype = entry["dtype"].as_str().unwrap().to_owned();
            Tensor { dtype, shape: sizes("shape"), bytes: data[offsets[0]..offsets[1]].to_vec() }
        };
        entries.iter().map(|(name, entry)| (name.clone(), tensor(entry))).collect()
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = self.tensors();
        edit(&mut tensors);
        self.write(WEIGHTS, serialise(&tensors, 0))
    }

    pub fn put(self, name: &str, tensor: Tensor) -> Self {
        self.edit_tensors(|tensors| drop(tensors.insert(name.to_owned(), tensor)))
    }

    pub fn take_out(self, name: &str) -> Self {
        self.edit_tensors(|tensors| drop(tensors.remove(name).unwrap()))
    }

    /// Converts every bf16 tensor.
    pub fn cast(self, dtype: &str) -> Self {
        self.edit_tensors(|tensors| {
            for tensor in tensors.values_mut().filter(|tensor| tensor.dtype == "BF16") {
                *tensor = tensor.cast(dtype);
            }
        })
    }

    pub fn misalign(self, bytes: usize) -> Self {
        let file = serialise(&self.tensors(), bytes);
        self.write(WEIGHTS, file)
    }

    /// Deals the tensors out to two files in turn, so that every layer spans both, and writes their index.
    pub fn shard(self, files: [&str; 2]) -> Self {
        let mut shards = [Tensors::new(), Tensors::new()];
        let mut weight_map = Map::new();
        for (position, (name, tensor)) in self.tensors().into_iter().enumerate() {
            weight_map.insert(name.clone(), files[position % 2].into());
            shards[position % 2].insert(name, tensor);
        }
        self.delete(WEIGHTS)
            .write(files[0], serialise(&shards[0], 0))
            .write(files[1], serialise(&shards[1], 0))
            .write(INDEX, json!({"metadata": {}, "weight_map": weight_map}).to_string())
    }

    /// Cuts or repeats each attention tensor's values to fit, as `Form.with_heads` does in the script.
    pub fn with_heads(self, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let sizes = json!({"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim});
        self.set(sizes).edit_tensors(|tensors| {
            for (name, tensor) in tensors {
                let shape = match name.rsplit('.').nth(1).unwrap() {
                    "q_proj" => vec![heads * head_dim, tensor.shape[1]],
                    "k_proj" | "v_proj" => vec![kv_heads * head_dim, tensor.shape[1]],
                    "o_proj" => vec![tensor.shape[0], heads * head_dim],
                    "q_norm" | "k_norm" => vec![head_dim],
                    _ => continue,
                };
                *tensor = Tensor::new("BF16", &shape, tensor.values().into_iter().cycle());
            }
        })
    }

    pub fn run(&self) -> Run {
        Run::new(self.folder())
    }

    /// Checks that this form gives what `transformers` gave for the case `name`.
    #[track_caller]
    pub fn assert_gives(&self, name: &str) {
        case(name).check(self.run(), FULL);
    }

    #[track_caller]
    pub fn assert_refused(&self, causes: &[&str]) {
        self.run().prompt_ids(&[1, 5, 9]).steps(1).assert_refused(causes);
    }
}
