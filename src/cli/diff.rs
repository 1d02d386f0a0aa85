//! `opsel diff`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgAction, Args};
use opsel_models::{Checkpoint, EngineOptions, Request};
use opsel_proof::{Verdict, diff, long_prompt, short_prompts};

use super::{DeviceFlags, Exit, Failure, Output, embedded};

#[derive(Args)]
pub(super) struct DiffArgs {
    /// A folder, a GGUF file, a Hugging Face id, or embedded:tiny-odd [default: the embedded tiny Mistral]
    model: Option<PathBuf>,
    /// The text to continue; repeat it for a batch [default: the start of the gate's long prompt, and five short ones]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', action = ArgAction::Set, conflicts_with = "prompt")]
    prompt_ids: Vec<u32>,
    /// How many of the long prompt's tokens to take; past its 320 it starts again
    #[arg(long, value_name = "N", default_value = "70", conflicts_with_all = ["prompt", "prompt_ids"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    prompt_len: u32,
    /// The tokens to generate
    #[arg(long, value_name = "N", default_value = "12")]
    max_tokens: NonZeroUsize,
    /// The most prompt tokens in one forward pass [default: 512, or for the default prompts 4 under the long one]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<NonZeroUsize>,
    /// Check the model's wiring instead: compare each module with the oracle's activations in DIR
    #[arg(long, value_name = "DIR")]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids", "prompt_len", "max_tokens", "prefill_chunk"])]
    goldens: Option<PathBuf>,
    /// Write the first call beyond tolerance to DIR, as safetensors and JSON
    #[arg(long, value_name = "DIR", conflicts_with = "goldens")]
    export: Option<PathBuf>,
    #[command(flatten)]
    pub(super) timeout: super::TimeoutFlag,
}

pub(super) fn run(args: &DiffArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    if let Some(goldens) = &args.goldens {
        return super::module_diff::run(args.model.as_deref(), goldens, flags, out);
    }
    args.export.as_deref().map(super::conform::check_export).transpose()?;
    let checkpoint = embedded::or_open(args.model.as_deref())?;
    let (requests, chunk) = args.work(&checkpoint)?;
    let options = flags.engine_options().prefill_chunk(args.prefill_chunk.map_or(chunk, NonZeroUsize::get));
    let mut report = flags.with_context(|context| Ok(diff(context, &checkpoint, &requests, &options)?))?;
    args.export.iter().try_for_each(|folder| report.export(folder))?;
    out.result(&report, || report.to_string())?;
    if args.export.is_some() && report.verdict == Verdict::Fail {
        super::conform::tell_of_export(report.exported.as_deref(), flags);
    }
    Ok(report.verdict.into())
}

impl DiffArgs {
    /// The requests, and their prefill chunk. By default most of the long prompt has the first pass to itself; its
    /// second chunk shares one with the short prompts, which then leave one after another.
    fn work(&self, checkpoint: &Checkpoint) -> Result<(Vec<Request>, usize), Failure> {
        let tokens = self.max_tokens.get();
        if !self.prompt.is_empty() || !self.prompt_ids.is_empty() {
            let requests = self.prompts(checkpoint)?.into_iter().map(|prompt| Request::new(prompt, tokens));
            return Ok((requests.collect(), EngineOptions::DEFAULT_PREFILL_CHUNK));
        }
        let room = checkpoint.max_positions().saturating_sub(tokens - 1).max(1);
        let long: Vec<_> =
            long_prompt(checkpoint)?.into_iter().cycle().take(room.min(self.prompt_len as usize)).collect();
        let chunk = long.len().saturating_sub(4).max(1);
        let short =
            short_prompts(checkpoint)?.into_iter().zip(2..).map(|(prompt, few)| Request::new(prompt, tokens.min(few)));
        Ok(([Request::new(long, tokens)].into_iter().chain(short).collect(), chunk))
    }

    fn prompts(&self, checkpoint: &Checkpoint) -> Result<Vec<Vec<u32>>, Failure> {
        if !self.prompt_ids.is_empty() {
            return Ok(vec![self.prompt_ids.clone()]);
        }
        if self.prompt.iter().any(String::is_empty) {
            return Err(Failure::input("the prompt is empty; it needs at least one character"));
        }
        let tokenizer = checkpoint.tokenizer()?;
        let tokenizer = tokenizer.ok_or_else(|| Failure::input("the model has no tokenizer.json; use --prompt-ids"))?;
        self.prompt.iter().map(|text| Ok(tokenizer.encode(text)?)).collect()
    }
}
