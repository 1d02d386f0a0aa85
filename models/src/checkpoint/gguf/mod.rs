//! A GGUF file, presented as the Hugging Face checkpoint that it was converted from.

mod decoder;
mod form;
mod header;
mod markers;
mod names;
mod rope;
mod scheme;
mod tensor;
mod translation;
mod unread;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::Path;

use opsel_ops::{Error, Result};
use serde_json::Value;

use super::tensors::{StoredTensor, Tensors};
use crate::files::{Config, Files};
pub use form::GgufForm;
use header::{Array, Header, MAGIC};
pub use tensor::GgufTensor;
pub use translation::GgufTranslation;

/// Counting each expert's matrices. The largest real models have under 100,000.
const MAX_TENSORS: usize = 1 << 18;

/// A file's metadata, under its own keys.
pub(super) struct Gguf {
    pub label: String,
    scalars: Config,
    arrays: BTreeMap<String, Array>,
}

impl Gguf {
    /// Reads the file at `path`, and the other parts of a split one.
    pub fn open(path: &Path) -> Result<(Self, Config, Tensors)> {
        let files = Files::Folder(path.parent().unwrap_or(path).to_owned());
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // The content decides, since Ollama's store drops the extension.
        if !name.to_ascii_lowercase().ends_with(".gguf") && !files.map(&name)?.starts_with(MAGIC) {
            let expected = "a GGUF file, or a folder with config.json and safetensors weights";
            return Err(Error::input(format!("{}: is a file of another kind; expected {expected}", path.display())));
        }
        let parts = parts(&name);
        let (gguf, mut stored) = Self::read(&files, &parts[0])?;
        if let Some(count) = gguf.scalars.get::<usize>("split.count")?.filter(|&count| count > parts.len()) {
            let problem = format!("is {count}, but the file is not named as a part: NAME-00001-of-{count:05}.gguf");
            return Err(gguf.scalars.error("split.count", problem));
        }
        for part in &parts[1..] {
            stored.extend(Self::read(&files, part)?.1);
        }
        let mut tensors = BTreeMap::new();
        for (name, tensor) in stored.into_iter().flat_map(|(name, tensor)| names::unstack(name, tensor)) {
            if tensors.len() == MAX_TENSORS {
                return Err(Error::input(format!("{}: has over {MAX_TENSORS} tensors", gguf.label)));
            }
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(Error::input(format!("{}: tensor {name} is stored twice", gguf.label)));
            }
        }
        let (config, tensors) = translation::translate(&gguf, tensors)?;
        Ok((gguf, config, tensors))
    }

    fn read(files: &Files, name: &str) -> Result<(Self, Vec<(String, StoredTensor)>)> {
        let label = files.label(name);
        let header = Header::parse(&files.map(name)?).map_err(|problem| Error::input(format!("{label}: {problem}")))?;
        let scalars = Config::from_value(&label, Value::Object(header.scalars))?;
        Ok((Self { label, scalars, arrays: header.arrays }, header.tensors))
    }

    /// An optional array, as `read` takes it.
    fn array<'a, T>(&'a self, key: &str, read: impl FnOnce(&'a Array) -> Result<T, String>) -> Result<Option<T>> {
        match self.arrays.get(key) {
            Some(array) => read(array).map(Some).map_err(|problem| self.scalars.error(key, problem)),
            None if self.scalars.has(key) => Err(self.scalars.error(key, "is not an array")),
            None => Ok(None),
        }
    }
}

/// The files of the model that has the file `name`: for `NAME-00002-of-00003.gguf` three, and otherwise that one.
pub(super) fn parts(name: &str) -> Vec<String> {
    let split = || {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let stem = rest.rsplit_once('-')?.0;
        let count: u16 = count.parse().ok()?;
        let parts: Vec<_> = (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect();
        parts.iter().any(|part| part == name).then_some(parts)
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}
