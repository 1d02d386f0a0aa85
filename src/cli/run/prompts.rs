//! The prompts of `run`: text, files and ids, in the order of the command line.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{ArgGroup, ArgMatches, Args, Command, FromArgMatches};

use crate::cli::Failure;
use crate::cli::text_file::{self, STDIN};

#[derive(Args)]
#[group(required = true, multiple = true)]
#[command(group = ArgGroup::new("text").args(["prompt", "prompt_file"]).multiple(true))]
struct PromptFlags {
    /// The text to continue; repeat it for a batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A file that holds one prompt; `-` is stdin
    #[arg(long, value_name = "FILE")]
    prompt_file: Vec<PathBuf>,
    /// A prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", allow_hyphen_values = true, value_parser = token_ids)]
    prompt_ids: Vec<Prompt>,
}

#[derive(Clone)]
pub(super) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

enum Source {
    Given(Prompt),
    File(PathBuf),
}

/// A derived parser loses the order between flags.
pub(super) struct Prompts(Vec<Source>);

impl Prompts {
    pub(super) fn read(&self) -> Result<Vec<Prompt>, Failure> {
        if self.0.iter().filter(|source| matches!(source, Source::File(path) if path == STDIN)).count() > 1 {
            return Err(Failure::input("--prompt-file - is given twice, but stdin holds one prompt"));
        }
        let read = |source: &Source| match source {
            Source::Given(Prompt::Text(text)) if text.is_empty() => {
                Err(Failure::input("the prompt is empty; it needs at least one character"))
            }
            Source::Given(prompt) => Ok(prompt.clone()),
            Source::File(path) => text_file::read("--prompt-file", path).map(Prompt::Text),
        };
        self.0.iter().map(read).collect()
    }
}

fn token_ids(text: &str) -> Result<Prompt, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty; it needs at least one token".to_owned());
    }
    let id = |id: &str| id.trim().parse().map_err(|_| format!("{id:?} is not a token id in any vocabulary"));
    text.split(',').map(id).collect::<Result<_, _>>().map(Prompt::Ids)
}

/// A prompt may start with a hyphen, so `--prompt $EMPTY --json` would take the flag for the text.
///
/// It looks at the raw arguments: once parsed, `--prompt --json` and `--prompt=--json` are the same.
pub(in crate::cli) fn refuse_flag_as_prompt(cli: impl FnOnce() -> Command) -> Result<(), clap::Error> {
    let args: Vec<_> = std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let mut values = args.windows(2).filter(|pair| pair[0] == "--prompt").map(|pair| &pair[1]).peekable();
    if values.peek().is_none() {
        return Ok(());
    }
    let mut cli = cli();
    cli.build();
    let Some(command) = args.iter().find_map(|arg| cli.find_subcommand(arg)) else { return Ok(()) };
    let long = command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?)));
    let short = command.get_arguments().filter_map(|flag| Some(format!("-{}", flag.get_short()?)));
    let flags: Vec<_> = long.chain(short).collect();
    values.find(|value| flags.contains(value)).map_or(Ok(()), |flag| {
        let message =
            format!("--prompt has no text before the flag {flag}; if that is the text, write --prompt={flag}");
        Err(command.clone().error(ErrorKind::InvalidValue, message))
    })
}

impl FromArgMatches for Prompts {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let PromptFlags { prompt, prompt_ids, prompt_file } = PromptFlags::from_arg_matches(matches)?;
        let given = prompt.into_iter().map(Prompt::Text).chain(prompt_ids).map(Source::Given);
        let places = ["prompt", "prompt_ids", "prompt_file"].into_iter().flat_map(|flag| matches.indices_of(flag));
        let mut placed: Vec<_> = places.flatten().zip(given.chain(prompt_file.into_iter().map(Source::File))).collect();
        placed.sort_by_key(|(place, _)| *place);
        Ok(Self(placed.into_iter().map(|(_, source)| source).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|prompts| *self = prompts)
    }
}

impl Args for Prompts {
    fn augment_args(command: Command) -> Command {
        PromptFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        PromptFlags::augment_args_for_update(command)
    }
}
