//! What the oracle said about a checkpoint.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use opsel_models::{Checkpoint, Engine, EngineOptions, Request, Token, decode_text};
use opsel_ops::{Context, ContextOptions, Error, Precision, REFERENCE_DEVICE, Result};
use serde::Deserialize;

use super::pair;
use super::score::{COMPARED, NEAR_TIE_NATS, logprob_limit, logprob_of};
use crate::file::{parse_versioned, read_versioned};
use crate::prompts::{self, PROMPTS, STEPS};

const VERSION: u64 = 1;
/// The oracle's best tokens that are kept at each step.
const TOP: usize = 20;
/// Some faults show only at positions this far out.
pub(super) const LONG: usize = 300;

/// The oracle's greedy tokens and best log-probs for 16 prompts or a few more, and the checkpoint that they came from.
#[derive(Clone, Debug)]
pub struct Goldens {
    stored: Stored,
    label: String,
    folder: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
struct Stored {
    provenance: Provenance,
    prompts: Vec<GoldenPrompt>,
    /// Each reaches past a length at which the model changes.
    #[serde(default)]
    far_prompts: Vec<GoldenPrompt>,
}

#[derive(Clone, Debug, Deserialize)]
struct Provenance {
    oracle: String,
    oracle_version: String,
    dtype: String,
    model: String,
    weights_sha256: String,
    config: serde_json::Value,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct GoldenPrompt {
    pub(super) prompt_ids: Vec<u32>,
    pub(super) token_ids: Vec<u32>,
    pub(super) top_ids: Vec<Vec<u32>>,
    pub(super) top_logprobs: Vec<Vec<f32>>,
}

impl Goldens {
    /// The name of the file in a goldens folder.
    pub const FILE: &str = "goldens.json";

    /// Reads a goldens folder. The gate also looks there for its lane's golden pair.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Err(Error::input(format!("{} is missing: `scripts/oracle.py goldens` writes it", path.display())));
        }
        Ok(Self {
            stored: read_versioned(&path, VERSION)?,
            label: path.display().to_string(),
            folder: Some(folder.into()),
        })
    }

    /// Parses the text of a goldens file.
    pub fn from_json(json: &str) -> Result<Self> {
        let stored = decode_text(json.as_bytes()).and_then(|json| parse_versioned(&json, VERSION));
        let stored = stored.map_err(|cause| Error::input(format!("{}: {cause}", Self::FILE)))?;
        Ok(Self { stored, label: Self::FILE.to_owned(), folder: None })
    }

    /// The names of the files in `folder` that a gate in `lane` reads.
    pub(crate) fn files_in(folder: &Path, lane: &str) -> Vec<String> {
        let pair = pair::file_names(lane).into_iter().filter(|name| folder.join(name).exists());
        [Self::FILE.to_owned()].into_iter().chain(pair).collect()
    }

    /// The limits that a gate holds a run to, as text for a hash.
    pub(crate) fn limits() -> String {
        format!("{NEAR_TIE_NATS} {COMPARED} {:?}", [Precision::Full, Precision::Reduced].map(logprob_limit))
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The oracle's name and version.
    pub(super) fn oracle(&self) -> (&str, &str) {
        (&self.stored.provenance.oracle, &self.stored.provenance.oracle_version)
    }

    /// The prompts, the far ones last, once it is sure that they are whole and that they came from `checkpoint`.
    pub(super) fn prompts_for(&self, checkpoint: &Checkpoint) -> Result<Vec<GoldenPrompt>> {
        self.check(checkpoint).map_err(|cause| Error::input(format!("{}: {cause}", self.label)))?;
        Ok([&self.stored.prompts[..], &self.stored.far_prompts].concat())
    }

    fn check(&self, checkpoint: &Checkpoint) -> Result<(), String> {
        let Stored { provenance, prompts, far_prompts } = &self.stored;
        if provenance.dtype != "float32" {
            return Err(format!("the oracle ran in {}, expected float32", provenance.dtype));
        }
        if prompts.len() != PROMPTS {
            return Err(format!("has {} prompts, expected {PROMPTS}", prompts.len()));
        }
        let other = |part: &str| format!("was made from another checkpoint ({}): {part}", provenance.model);
        if !checkpoint.is_same_model(&provenance.config) {
            return Err(other("its config means another model"));
        }
        let (theirs, ours) = (&provenance.weights_sha256, checkpoint.weights_sha256());
        if *theirs != ours {
            return Err(other(&format!("its weights have the hash {theirs}, and these have {ours}")));
        }
        let check = |(index, prompt): (usize, &GoldenPrompt)| {
            prompt.check(checkpoint.vocab_size()).map_err(|problem| format!("prompt {} {problem}", index + 1))
        };
        prompts.iter().chain(far_prompts).enumerate().try_for_each(check)?;
        let distinct: HashSet<_> = prompts.iter().map(|prompt| &prompt.prompt_ids).collect();
        let (longest, needed) =
            (distinct.iter().map(|ids| ids.len()).max().unwrap_or(0), prompts::room(checkpoint).min(LONG));
        if longest < needed || distinct.len() < PROMPTS {
            return Err(format!(
                "expected {PROMPTS} different prompts, one of {needed} tokens or more, found {} and {longest}",
                distinct.len()
            ));
        }
        Ok(())
    }
}

impl GoldenPrompt {
    fn check(&self, vocabulary: usize) -> Result<(), String> {
        if [self.token_ids.len(), self.top_ids.len(), self.top_logprobs.len()] != [STEPS; 3] {
            return Err(format!("does not have {STEPS} each of `token_ids`, `top_ids` and `top_logprobs`"));
        }
        let top = TOP.min(vocabulary);
        for (step, (ids, logprobs)) in self.top_ids.iter().zip(&self.top_logprobs).enumerate() {
            let is_ranked = logprobs.is_sorted_by(|a, b| a >= b) && logprobs.iter().all(|value| value.is_finite());
            if ids.len() != top || logprobs.len() != top || !is_ranked {
                return Err(format!("does not have {top} ids and log-probs, best first, at step {}", step + 1));
            }
            if ids[0] != self.token_ids[step] {
                return Err(format!("has a token at step {} that is not the oracle's best", step + 1));
            }
        }
        match self.prompt_ids.iter().chain(self.top_ids.iter().flatten()).find(|&&id| id as usize >= vocabulary) {
            Some(id) => Err(format!("has the token id {id}, past the vocabulary of {vocabulary}")),
            None => Ok(()),
        }
    }

    /// The same steps with the log-probs of another run. The tokens that are compared stay first, and that run's best
    /// follow them.
    pub(super) fn retold_by(&self, steps: &[Token]) -> Self {
        let retold = |(token, ids): (&Token, &Vec<u32>)| -> (Vec<_>, Vec<_>) {
            let compared = ids.iter().take(COMPARED).map(|&id| (id, logprob_of(token, id)));
            compared.chain(token.top_logprobs(TOP)).unzip()
        };
        let (top_ids, top_logprobs) = steps.iter().zip(&self.top_ids).map(retold).unzip();
        Self { top_ids, top_logprobs, ..self.clone() }
    }

    /// Goldens from the `reference` device. They share the model's wiring, so they check only providers.
    pub(super) fn from_reference(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Vec<Self>> {
        let context = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
        let prompts = prompts::for_checkpoint(checkpoint)?.into_iter();
        let requests: Vec<_> = prompts.map(|prompt| Request::new(prompt, STEPS).with_logprobs(true)).collect();
        // One batch reads each weight once a step, and on this device it changes no bit.
        let mut engine = Engine::load(&context, checkpoint, &options.clone().max_batch(PROMPTS), &requests)?;
        let empty = |request: &Request| Self {
            prompt_ids: request.prompt().to_vec(),
            token_ids: Vec::new(),
            top_ids: Vec::new(),
            top_logprobs: Vec::new(),
        };
        let mut goldens: Vec<_> = requests.iter().map(empty).collect();
        engine.generate(&requests, |token| {
            let (golden, (ids, logprobs)) = (&mut goldens[token.request], token.top_logprobs(TOP).into_iter().unzip());
            golden.token_ids.push(token.id);
            golden.top_ids.push(ids);
            golden.top_logprobs.push(logprobs);
        })?;
        let unusable =
            |problem| Error::input(format!("the reference device gives no usable goldens: a prompt {problem}"));
        goldens.iter().try_for_each(|golden| golden.check(checkpoint.vocab_size())).map_err(unusable)?;
        Ok(goldens)
    }
}
