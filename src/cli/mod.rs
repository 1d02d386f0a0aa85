//! The command line, with a file for each subcommand.

mod absent;
mod bench;
mod conform;
mod device_flags;
mod devices;
mod diff;
mod embedded;
mod engine_flags;
mod exit;
mod gate;
#[cfg(unix)]
mod isolation;
mod junit;
mod matrix;
mod module_diff;
mod ops;
mod output;
mod perplexity;
mod profile;
#[cfg(feature = "mpi")]
mod ranks;
mod record;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod summary;
mod table;
mod text_file;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::device_flags::DeviceFlags;
use self::exit::{Exit, Failure};
use self::output::Output;

/// Run language models through named ops, and prove which device did the work.
#[derive(Parser)]
#[command(name = "opsel", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: DeviceFlags,
    /// Print one JSON document, and nothing else, on stdout
    #[arg(long, global = true, help_heading = device_flags::HEADING)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Generate from one or more prompts
    Run(run::RunArgs),
    /// Serve a model to OpenAI's clients
    #[cfg(feature = "serve")]
    Serve(serve::ServeArgs),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::PerplexityArgs),
    /// Time prefill and decoding
    Bench(bench::BenchArgs),
    /// Show where a step's time goes, by op, provider and shape
    Profile(profile::ProfileArgs),
    /// Hold a model's tokens and log-probs to an oracle's, and prove that the device did the work
    Gate(gate::GateArgs),
    /// Check every available provider of a device against the reference
    Conform(conform::ConformArgs),
    /// Run a model and name the first call that differs from the reference
    Diff(diff::DiffArgs),
    /// List each op's providers, in the order that the selector asks them
    Ops,
    /// List the devices, and what each really runs on here
    Devices(devices::DevicesArgs),
    /// Run the device's lane, write its evidence, and render matrix.md from all lanes' evidence
    Matrix(matrix::MatrixArgs),
}

#[derive(Args)]
struct TimeoutFlag {
    /// How long one call may take; 0 runs the check in this process, as a debugger needs [default: 60, or 900 on a simulator; a model's calls get at least ten times that]
    #[arg(long = "timeout", value_name = "SECONDS")]
    seconds: Option<u64>,
}

/// Runs the command line of this process, with every op, device and architecture that is linked in.
///
/// A check or a profile runs this executable again, with the same arguments, so that it outlives a device's crash. Whatever `main`
/// does before this call happens in that process too.
pub fn main() -> ExitCode {
    let matches = run::refuse_flag_as_prompt(Cli::command).and_then(|()| Cli::command().try_get_matches());
    let matches = matches.unwrap_or_else(|error| exit::on_bad_usage(&error));
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| exit::on_bad_usage(&error));
    output::log_to_stderr();
    let mut out = Output::new(cli.json);
    let is_check =
        matches!(cli.command, Command::Gate(_) | Command::Conform(_) | Command::Diff(_) | Command::Matrix(_));
    out.summarises(is_check);
    // The launcher ends a job that crashes, and the ranks watch each other for hangs, so a check needs no child.
    #[cfg(feature = "mpi")]
    if cli.flags.tensor_parallel.is_some() {
        return ExitCode::from(ranks::run(cli, &matches, is_check, &mut out));
    }
    #[cfg(unix)]
    if cli.timeout().is_some_and(|flag| flag.seconds != Some(0)) {
        let code = isolated(&mut cli, is_check, &mut out);
        return ExitCode::from(code.unwrap_or_else(|failure| failure.report(is_check, &mut out) as u8));
    }
    ExitCode::from(execute(&cli, is_check, &mut out))
}

/// Runs a check as the supervisor of a child, or as that child.
#[cfg(unix)]
fn isolated(cli: &mut Cli, is_check: bool, out: &mut Output) -> Result<u8, Failure> {
    let worker = isolation::Worker::attach(cli.timeout().and_then(|flag| flag.seconds));
    if let Some(worker) = worker.map_err(|error| Failure::new(opsel_ops::ErrorKind::System, error))? {
        let worker = &*Box::leak(Box::new(worker));
        cli.flags.runner = Some(worker);
        let code = execute(cli, is_check, out);
        worker.finish(code);
        return Ok(code);
    }
    Ok(isolation::supervise()?.unwrap_or_else(|| {
        tracing::warn!("this program cannot run itself here, so a crash or a hang will end the whole check");
        execute(cli, is_check, out)
    }))
}

fn execute(cli: &Cli, is_check: bool, out: &mut Output) -> u8 {
    // A kernel under development panics. That is a device's failure, and scripts need its exit code and its JSON.
    let panicked = |_| Err(Failure::new(opsel_ops::ErrorKind::Failed, "the command ended in a panic"));
    let result = catch_unwind(AssertUnwindSafe(|| dispatch(cli, out))).unwrap_or_else(panicked);
    result.unwrap_or_else(|failure| failure.report(is_check, out)) as u8
}

impl Cli {
    /// The flag of a command that runs in a child process.
    fn timeout(&self) -> Option<&TimeoutFlag> {
        match &self.command {
            Command::Conform(args) => Some(&args.timeout),
            Command::Gate(args) => Some(&args.timeout),
            Command::Diff(args) => Some(&args.timeout),
            Command::Matrix(args) => Some(&args.timeout),
            Command::Profile(args) => Some(&args.timeout),
            _ => None,
        }
    }
}

fn dispatch(cli: &Cli, out: &mut Output) -> Result<Exit, Failure> {
    absent::refuse(cli.flags.device_name())?;
    absent::refuse_ranks(cli.flags.tensor_parallel)?;
    match &cli.command {
        Command::Run(args) => run::run(args, &cli.flags, out),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::run(args, &cli.flags, out),
        Command::Perplexity(args) => perplexity::run(args, &cli.flags, out),
        Command::Bench(args) => bench::run(args, &cli.flags, out),
        Command::Profile(args) => profile::run(args, &cli.flags, out),
        Command::Conform(args) => conform::run(args, &cli.flags, out),
        Command::Gate(args) => gate::run(args, &cli.flags, out),
        Command::Diff(args) => diff::run(args, &cli.flags, out),
        Command::Matrix(args) => matrix::run(args, &cli.flags, out),
        Command::Ops => ops::run(&cli.flags, out),
        Command::Devices(args) => devices::run(args, &cli.flags, out),
    }
}
