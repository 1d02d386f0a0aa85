//! A model's files, checked and ready to load on any device.

mod generation;
mod gguf;
mod locate;
mod quantization;
mod safetensors;
mod shards;
mod tensors;
mod weights;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use opsel_ops::{Context, ContextOptions, Error, REFERENCE_DEVICE, Result};

use crate::architecture::{Registration, Resolved};
use crate::files::{Config, Files};
use crate::{Architecture, ChatTemplate, Loader, ModelSpec, RopePath, Tokenizer};
pub use generation::GenerationDefaults;
use gguf::Gguf;
pub use gguf::{GgufForm, GgufTensor, GgufTranslation};
use locate::locate;
use quantization::Quantization;
use shards::Shards;
pub(crate) use weights::Weights;

pub(crate) const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";

/// A model's config, weights and tokenizer. The weights are mapped, not read, so opening one is quick at any size.
pub struct Checkpoint {
    source: Source,
    config: Config,
    name: &'static str,
    resolved: Resolved,
    spec: ModelSpec,
    /// Those that the configs name. Finding the rest takes the tokenizer.
    stop_tokens: Vec<u32>,
    all_stop_tokens: OnceLock<Vec<u32>>,
    weights: Weights,
    tokenizer: OnceLock<Result<Option<Tokenizer>, Arc<Error>>>,
}

/// Where the tokenizer and the chat template are.
enum Source {
    Files(Files),
    Gguf(Gguf),
}

impl Checkpoint {
    /// Opens a folder or a GGUF file, or else a Hugging Face id, which is downloaded to the standard cache unless it
    /// is there.
    ///
    /// The config and every tensor's name, type and shape are checked here. The weight files must not be rewritten in
    /// place while the checkpoint or an engine made from it lives.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let path = locate(model.as_ref())?;
        if path.is_dir() {
            return Self::from_folder(Files::Folder(path));
        }
        let (gguf, config, tensors) = Gguf::open(&path)?;
        let (resolved, weights) = (resolve(&config)?, Weights::new(gguf.label.clone(), "its metadata", tensors, None));
        Self::new(Source::Gguf(gguf), config, resolved, weights)
    }

    /// Opens files that are in memory, each given as its name and its bytes.
    pub fn from_files<'a>(files: impl IntoIterator<Item = (&'a str, &'static [u8])>) -> Result<Self> {
        Self::from_folder(Files::Memory(files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect()))
    }

    fn from_folder(files: Files) -> Result<Self> {
        let config = read_config(&files)?;
        let (resolved, quantization) = (resolve(&config)?, Quantization::parse(&config)?);
        let weights = Weights::new(files.origin(), CONFIG, safetensors::open(&files, &config)?, quantization);
        Self::new(Source::Files(files), config, resolved, weights)
    }

    fn new(
        source: Source,
        config: Config,
        (name, resolved): (&'static str, Resolved),
        weights: Weights,
    ) -> Result<Self> {
        let spec = resolved.architecture.spec();
        spec.check(name)?;
        let mut stop_tokens = config.token_ids("eos_token_id")?;
        if let Some(text) = config.section("text_config")? {
            stop_tokens.extend(text.token_ids("eos_token_id")?);
        }
        if let Source::Files(files) = &source
            && let Some(generation) = files.json(GENERATION_CONFIG)?
        {
            stop_tokens.extend(generation.token_ids("eos_token_id")?);
        }
        let (all_stop_tokens, tokenizer) = Default::default();
        let checkpoint =
            Self { source, config, name, resolved, spec, stop_tokens, all_stop_tokens, weights, tokenizer };
        checkpoint.check_tensors()?;
        Ok(checkpoint)
    }

    /// Loads the model on the one device where that costs nothing.
    fn check_tensors(&self) -> Result<()> {
        let context = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
        let loader = Loader::new(&context, self, RopePath::Direct, &|| Ok(())).dry();
        self.definition().load(&loader)?;
        self.weights.check_unread(self.name, &loader.into_read())
    }

    /// The architecture's name, such as `MistralForCausalLM`.
    pub fn architecture(&self) -> &'static str {
        self.name
    }

    /// What the model declares: its KV layers, its op counts and its limits.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// Token ids run from 0 to below this.
    pub fn vocab_size(&self) -> usize {
        self.spec.vocab_size
    }

    /// The most tokens that a sequence may feed.
    pub fn max_positions(&self) -> usize {
        self.spec.max_positions
    }

    /// The `config.json` as it is written, or the one that a GGUF file's metadata means.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Every `eos_token_id` of `config.json` and `generation_config.json`, and of a valid tokenizer the `eos_token`
    /// and the special tokens that are known to end a turn.
    pub fn stop_tokens(&self) -> &[u32] {
        self.all_stop_tokens.get_or_init(|| {
            let tokenizer = self.tokenizer().ok().flatten();
            let ends =
                tokenizer.into_iter().flat_map(|tokenizer| tokenizer.turn_ends().into_iter().chain(tokenizer.eos()));
            BTreeSet::from_iter(self.stop_tokens.iter().copied().chain(ends)).into_iter().collect()
        })
    }

    /// The tokenizer, or `None` if the checkpoint has none. The first call parses it.
    pub fn tokenizer(&self) -> Result<Option<&Tokenizer>> {
        let parsed = self.tokenizer.get_or_init(|| {
            match &self.source {
                Source::Files(files) => Tokenizer::load(files),
                Source::Gguf(gguf) => gguf.tokenizer(),
            }
            .map_err(Arc::new)
        });
        parsed.as_ref().map(Option::as_ref).map_err(|error| Error::input(error.to_string()).with_source(error.clone()))
    }

    /// The chat template. It is an error to have none.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        match &self.source {
            Source::Files(files) => ChatTemplate::load(files),
            Source::Gguf(gguf) => gguf.chat_template(),
        }
    }

    /// The bytes that the stored tensors take.
    pub fn weights_bytes(&self) -> u64 {
        self.weights.tensors().size_in_bytes()
    }

    /// A hash of the weights that does not depend on how they are split into files.
    ///
    /// It is the SHA-256, in lowercase hex, of all stored tensors in bytewise order of their names: for each the line
    /// `NAME DTYPE DIMxDIM\n`, with the type as safetensors or ggml spells it, and then its bytes.
    pub fn weights_sha256(&self) -> String {
        self.weights.tensors().sha256()
    }

    /// Whether another `config.json` means the same model as this one's. Spelling and unknown keys make no difference;
    /// a config that would be refused is another model.
    pub fn is_same_model(&self, config: &serde_json::Value) -> bool {
        let other = Config::from_value(CONFIG, config.clone()).and_then(|config| resolve(&config));
        other.is_ok_and(|(_, other)| self.resolved.equals(&other))
    }

    pub(crate) fn definition(&self) -> &dyn Architecture {
        &*self.resolved.architecture
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.weights
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} in {}", self.name, self.weights.origin())
    }
}

fn read_config(files: &Files) -> Result<Config> {
    files.json(CONFIG)?.ok_or_else(|| {
        // A folder with only a GGUF file has no config either, and that is the more useful thing to say.
        let weights = files.names().and_then(|names| Shards::find(files, &names, None));
        let also = weights.err().map(|error| format!("; {error}")).unwrap_or_default();
        Error::input(format!("{} is missing{also}", files.label(CONFIG)))
    })
}

fn resolve(config: &Config) -> Result<(&'static str, Resolved)> {
    let registration = Registration::find(config)?;
    Ok((registration.name, (registration.parse)(config)?))
}
