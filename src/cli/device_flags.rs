//! The flags that every subcommand shares, and the context that they open.

use clap::{Args, ValueEnum};
use opsel_models::{EngineOptions, RopePath};
use opsel_ops::registry::{self, DeviceEntry};
use opsel_ops::{Context, ContextOptions, ErrorKind, Ranks};
use opsel_proof::{InProcess, Runner, shell_word};

use super::Failure;

pub(super) const HEADING: &str = "Shared options";
const DEFAULT_DEVICE: &str = "cpu";

#[derive(Args, Clone)]
#[command(next_help_heading = HEADING)]
pub(super) struct DeviceFlags {
    /// The device to run on; `opsel devices` lists them [default: cpu]
    #[arg(long, global = true, value_name = "D")]
    pub(super) device: Option<String>,
    /// One of the device's own options, such as index=1
    #[arg(long, global = true, value_name = "K=V", value_parser = key_and_value)]
    pub(super) device_opt: Vec<(String, String)>,
    /// Host threads [default: the cores that this process may use]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) threads: Option<u16>,
    /// Fail where an op would fall back to the host
    #[arg(long, global = true)]
    strict: bool,
    /// Take RoPE's angles from a table, or compute them in each call
    #[arg(long, global = true, value_enum, default_value_t = Rope::Cache)]
    pub(super) rope: Rope,
    /// Make a provider unavailable, for one op or for all; OP:* names all of an op's
    #[arg(long, global = true, value_name = "[OP:]PROVIDER")]
    disable: Vec<String>,
    /// Run every fused op as its parts
    #[arg(long, global = true)]
    no_fuse: bool,
    /// Run every step eagerly, on a device that would replay recorded ones
    #[arg(long, global = true)]
    no_replay: bool,
    /// Run an architecture that the device does not list
    #[arg(long, global = true)]
    pub(super) allow_unlisted: bool,
    /// Split the model over the N processes that `mpirun -n N` has started
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) tensor_parallel: Option<u16>,
    /// How long one of those ranks may keep the others waiting
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) rank_timeout: u64,
    #[arg(skip)]
    pub(super) ranks: Option<Ranks>,
    #[arg(skip)]
    pub(super) runner: Option<&'static dyn Runner>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Rope {
    Cache,
    Direct,
}

impl From<Rope> for RopePath {
    fn from(rope: Rope) -> Self {
        match rope {
            Rope::Cache => Self::Cache,
            Rope::Direct => Self::Direct,
        }
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}

impl DeviceFlags {
    pub(super) fn device_name(&self) -> &str {
        self.device.as_deref().unwrap_or(DEFAULT_DEVICE)
    }

    /// The start of a command line that runs `subcommand` of this program on the same device.
    pub(super) fn command(&self, subcommand: &str) -> String {
        let program = std::env::args_os().next().map_or("opsel".into(), shell_word);
        let mut command = format!("{program} {subcommand} --device {}", shell_word(self.device_name()));
        command.extend(self.device_opt.iter().map(|(key, value)| format!(" --device-opt {key}={}", shell_word(value))));
        command.extend(self.threads.map(|threads| format!(" --threads {threads}")));
        command.extend(self.tensor_parallel.map(|ranks| format!(" --tensor-parallel {ranks}")));
        command
    }

    /// A device with no flag but `--threads`.
    pub(super) fn defaults_for(&self, device: &str) -> ContextOptions {
        self.threads.map(usize::from).into_iter().fold(ContextOptions::new(device), ContextOptions::threads)
    }

    /// What the flags ask of their own device, and the defaults for any other.
    pub(super) fn options_for(&self, device: &str) -> ContextOptions {
        let mut options = self.defaults_for(device).strict(self.strict).fuse(!self.no_fuse).replay(!self.no_replay);
        if device == self.device_name() {
            options = self.device_opt.iter().fold(options, |options, (key, value)| options.device_option(key, value));
            options = self.disable.iter().fold(options, ContextOptions::disable);
            options = self.ranks.iter().cloned().fold(options, ContextOptions::ranks);
        }
        options
    }

    /// With no reuse of prefixes, which would skip work that a command means to time or to check.
    pub(super) fn engine_options(&self) -> EngineOptions {
        EngineOptions::default().rope(self.rope.into()).allow_unlisted(self.allow_unlisted).prefix_cache(false)
    }

    /// Opens the device for `work`, and closes it however that ends: some vendor libraries crash in a later close.
    pub(super) fn with_context<T>(&self, work: impl FnOnce(&Context) -> Result<T, Failure>) -> Result<T, Failure> {
        let context = self.runner().open(&self.options_for(self.device_name()))?;
        let value = work(&context)?;
        self.runner().close(&context)?;
        Ok(value)
    }

    pub(super) fn runner(&self) -> &'static dyn Runner {
        self.runner.unwrap_or(&InProcess)
    }

    /// Shows `look` the chosen device, or each one when none is chosen, open or else with the reason why not.
    pub(super) fn survey<T>(
        &self,
        mut look: impl FnMut(&'static DeviceEntry, Result<&Context, String>) -> T,
    ) -> Result<Vec<T>, Failure> {
        let entries = match &self.device {
            Some(name) => vec![registry::device(name)?],
            None => registry::devices(),
        };
        let visit = |entry: &'static DeviceEntry| match Context::open(&self.options_for(entry.name())) {
            Err(error) if error.kind() == ErrorKind::Input => Err(error.into()),
            Err(error) => Ok(look(entry, Err(error.to_string()))),
            Ok(context) => {
                let seen = look(entry, Ok(&context));
                context.close()?;
                Ok(seen)
            }
        };
        entries.into_iter().map(visit).collect()
    }
}
