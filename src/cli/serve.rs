//! `opsel serve`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use opsel_models::{Capacity, Checkpoint, Engine};
use opsel_serve::{Server, ServerOptions};
use serde_json::json;

use super::engine_flags::EngineFlags;
use super::{DeviceFlags, Exit, Failure, Output};

/// The pool must hold one sequence of the greatest length, which at a model's own limit can take tens of gigabytes.
const DEFAULT_POSITIONS: usize = 32_768;

#[derive(Args)]
#[command(after_help = "Clients must send the key in OPSEL_API_KEY, if it is set. Any host but loopback needs one.")]
// Sequences that are decoding wait for each chunk of another's prompt.
#[command(mut_arg("prefill_chunk", |chunk| chunk.default_value("128")))]
pub(super) struct ServeArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The most tokens in a prompt and its answer, where the model and the pool allow as many
    #[arg(long, value_name = "N", default_value_t = DEFAULT_POSITIONS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_positions: usize,
    /// The most sequences that run or wait; a request past that gets a 429
    #[arg(long, value_name = "N", default_value_t = ServerOptions::DEFAULT_MAX_QUEUE)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    max_queue: usize,
    /// How long running requests may take after SIGTERM or SIGINT
    #[arg(long, value_name = "SECONDS", default_value_t = ServerOptions::DEFAULT_SHUTDOWN_TIMEOUT.as_secs())]
    shutdown_timeout: u64,
    #[command(flatten)]
    engine: EngineFlags,
}

pub(super) fn run(args: &ServeArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    let options = ServerOptions::new(&args.host, args.port)
        .api_key(std::env::var_os("OPSEL_API_KEY").map(|key| key.to_string_lossy().into_owned()))
        .max_queue(args.max_queue)
        .shutdown_timeout(Duration::from_secs(args.shutdown_timeout));
    // Each connection takes a descriptor. Where the system refuses more, the later ones wait.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let server = Server::bind(options)?;
    let checkpoint = Arc::new(Checkpoint::open(&args.model)?);
    let (name, url) = (args.model.to_string_lossy(), format!("http://{}", server.address()));

    flags.with_context(|context| {
        let capacity = args.engine.capacity(Capacity::new(args.max_positions));
        let mut engine = Engine::load(context, &checkpoint, &args.engine.options(flags).share_chunks(true), capacity)?;
        let (device, positions) = (context.device_name(), engine.positions());
        let mut announced = Ok(());
        server.run(&name, checkpoint.clone(), context, &mut engine, || {
            let text = || format!("serving {name} on {device}, for up to {positions} tokens, at {url}\n");
            announced = out.result(&json!({"url": url, "model": name, "device": device, "positions": positions}), text);
        })?;
        announced.map(|()| Exit::Done)
    })
}
