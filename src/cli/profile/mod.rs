//! `opsel profile`: where a step's time goes, by op, provider and shape.

mod calls;
mod ceilings;
mod clock;
mod report;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use clap::{Args, value_parser};
use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, ErrorKind, Platform, Result};
use opsel_proof::Runner;

use self::calls::{Kind, Profiler};
use self::ceilings::Ceilings;
use self::report::{Phase, Report};
use super::{DeviceFlags, Exit, Failure, Output};

const DEFAULT_PREFILL: usize = 512;
/// Decoding steps that are not timed. The first of a bucket is recorded, where the device replays.
const WARM_UP: usize = 2;
/// The most decoding steps that are taken apart, after the timed ones.
const WATCHED: usize = 24;

#[derive(Args)]
pub(super) struct ProfileArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    /// Profile one pass over a prompt of N tokens; 0 skips it [default: 512, or half the model's positions]
    #[arg(long, value_name = "N")]
    prefill: Option<u16>,
    /// Time N decoding steps after such a prompt, and profile the next; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 16)]
    decode: u16,
    /// Decode N sequences at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    batch: u16,
    /// Take the device's GB/s and GFLOP/s from its data sheet, and do not measure them
    #[arg(long, value_name = "GB/S,GFLOP/S")]
    ceilings: Option<Ceilings>,
    #[command(flatten)]
    pub(super) timeout: super::TimeoutFlag,
}

/// A context, and what notes its calls so that a crash has a name.
type Watched<'a> = (&'a Context, &'static dyn Runner);

/// A phase's step: its seconds with nothing observing it, and its calls.
struct Measured {
    seconds: f64,
    kinds: Vec<Kind>,
}

pub(super) fn run(args: &ProfileArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let positions = checkpoint.max_positions();
    let prefill = args.prefill.map_or(DEFAULT_PREFILL.min(positions / 2), Into::into);
    let needed = if args.decode == 0 { prefill } else { prefill.max(1) + WARM_UP + usize::from(args.decode) + 1 };
    if needed == 0 {
        return Err(Failure::input("--prefill and --decode are both 0, so there is nothing to profile"));
    }
    if needed > positions {
        return Err(Failure::input(format!(
            "--prefill and --decode need {needed} positions; the model has {positions}"
        )));
    }
    let options = flags.engine_options().prefill_chunk(prefill.max(1)).max_batch(args.batch.into()).prefill_first(true);
    let report =
        flags.with_context(|context| args.profile((context, flags.runner()), &checkpoint, &options, prefill))?;
    if report.info.platform != Platform::Hardware {
        tracing::warn!("these are the speeds of a {}, not of the device's hardware", report.info.platform);
    }
    out.result(&report, || report.text())?;
    Ok(if report.wrong.is_empty() { Exit::Done } else { Exit::Failed })
}

impl ProfileArgs {
    fn profile(
        &self,
        device @ (context, runner): Watched<'_>,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        tokens: usize,
    ) -> Result<Report, Failure> {
        if context.info().platform == Platform::Mock {
            let device = context.device_name();
            return Err(Failure::new(ErrorKind::Unavailable, format!("`{device}` is a mock, which computes nothing")));
        }
        // Each prompt is new, so that what an earlier one left in the cache is not the right answer.
        let prompt = |number: usize| -> Vec<u32> {
            let scattered = |index: usize| (index + 1 + number * 7919) as u64 * 2_654_435_761;
            (0..tokens.max(1)).map(|index| (scattered(index) % checkpoint.vocab_size() as u64) as u32).collect()
        };
        let (steps, batch) = (usize::from(self.decode), usize::from(self.batch));
        let decoding: Vec<_> = (0..batch).map(|it| Request::new(prompt(it), 1 + WARM_UP + steps + WATCHED)).collect();
        let mut engine = Engine::load(context, checkpoint, options, &decoding[..if steps > 0 { batch } else { 1 }])?;

        let mut prompts = (batch..).map(|number| [Request::new(prompt(number), 1)]);
        let mut pass = || prompts.next().map_or(Ok(false), |it| engine.generate(&it, |_| {}).map(|_| true));
        let prefill = (tokens > 0).then(|| measure(device, 1, 3, &mut pass)).transpose()?;
        let decode = (steps > 0).then(|| {
            let mut running = engine.start(&decoding)?;
            let mut started = 0;
            while started < batch
                && let Some(first_tokens) = running.step()?
            {
                started += first_tokens.len();
            }
            measure(device, WARM_UP, steps, || Ok(running.step()?.is_some()))
        });
        let decode = decode.transpose()?;
        drop(engine);

        let kinds = || prefill.iter().chain(&decode).flat_map(|phase| &phase.kinds);
        let busiest = kinds().filter(|kind| kind.weight.is_some()).max_by_key(|it| it.flops * it.sites.len() as u64);
        let weight = busiest.filter(|kind| kind.flops > 0).and_then(|kind| kind.weight.as_ref());
        let measure = || clock::unnoted(runner, "the measuring of the ceilings", || Ceilings::measure(context, weight));
        let mut ceilings = self.ceilings.map_or_else(measure, Ok)?;
        if ceilings.measured {
            let rates = kinds().flat_map(|kind| kind.ways.iter().map(|way| kind.flops as f64 / kind.seconds(way)));
            ceilings.gflop_per_second = ceilings.gflop_per_second.map(|best| rates.fold(best * 1e9, f64::max) / 1e9);
        }
        let prefill = prefill.map(|it| Phase::new(tokens, 0, &it, ceilings));
        let decode = decode.map(|it| Phase::new(batch, tokens.max(1) + WARM_UP + steps, &it, ceilings));
        Ok(Report::new(&self.model, context, ceilings, prefill, decode))
    }
}

/// Takes `warm_up` steps, times `timed` more, and then takes further ones apart. `step` says whether it ran one.
fn measure(
    (context, runner): Watched<'_>,
    warm_up: usize,
    timed: usize,
    mut step: impl FnMut() -> Result<bool>,
) -> Result<Measured> {
    let mut once = |_| {
        context.sync()?;
        let start = Instant::now();
        step()?;
        Ok(start.elapsed().as_secs_f64())
    };
    (0..warm_up).try_for_each(|index| once(index).map(drop))?;
    let seconds = clock::unnoted(runner, "a timed step", || (0..timed).map(&mut once).collect::<Result<Vec<_>>>())?;
    let profiler = Rc::new(Profiler::new(context, runner));
    let kinds = context.observing(vec![profiler.clone()], || profiler.watch(step))?;
    Ok(Measured { seconds: clock::median(&seconds), kinds })
}
