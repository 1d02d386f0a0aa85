//! The engine around a model that does nothing.

use std::time::Instant;

use opsel_models::*;
use opsel_ops::*;

use crate::median;

const RUNNING: usize = 256;
const PROMPT: usize = 200;
const STEPS: usize = 100;

#[derive(PartialEq)]
struct Idle;

register_architecture!("Idle", "idle", |_| Ok(Idle));

impl Architecture for Idle {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(2, 4096, vec![KvSpec::new(1, 1)], OpCounts::default())
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        Ok(Box::new(Zeros(loader.context().clone())))
    }
}

struct Zeros(Context);

impl Model for Zeros {
    fn forward(&self, step: &Step, _: &[KvCache]) -> Result<Option<Tensor>> {
        let rows = step.logit_rows().len();
        (rows > 0).then(|| self.0.upload(&HostTensor::from_f32(Shape::new(rows, 2), vec![0.0; 2 * rows])?)).transpose()
    }
}

fn engine(kv_tokens: usize) -> Result<Engine> {
    let header = br#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat().leak();
    let files = [("config.json", &br#"{"model_type": "idle"}"#[..]), ("model.safetensors", weights)];
    let (context, options) = (Context::open(&ContextOptions::new("cpu").threads(1))?, EngineOptions::default());
    let options = options.max_batch(RUNNING).prefill_chunk(RUNNING * PROMPT);
    Engine::load(&context, &Checkpoint::from_files(files)?, &options, Capacity::new(4096).kv_tokens(kv_tokens))
}

/// One that shares no block with those of other numbers.
fn request(number: usize, max_tokens: usize) -> Request {
    let prompt = (0..PROMPT).map(|at| (number >> (at % 16) & 1) as u32).collect();
    Request::new(prompt, max_tokens).with_salt(&(number >> 16).to_string())
}

fn finish(engine: &mut Engine, numbers: std::ops::Range<usize>) -> Result<()> {
    for number in numbers {
        engine.submit(request(number, 4))?;
        while engine.occupancy().waiting >= RUNNING {
            engine.step()?;
        }
    }
    while !engine.is_idle() {
        engine.step()?;
    }
    Ok(())
}

fn time_steps(waiting: usize, finished: usize) -> Result<()> {
    let mut engine = engine((RUNNING + finished / 2) * (PROMPT + 2 * STEPS))?;
    finish(&mut engine, 0..finished)?;
    for number in finished..finished + RUNNING + waiting {
        engine.submit(request(number, 2 * STEPS))?;
    }
    engine.step()?;
    let Occupancy { running, waiting, kv_blocks_cached, .. } = engine.occupancy();
    let mut step = |_| {
        let start = Instant::now();
        engine.step().map(drop).map(|()| 1e6 * start.elapsed().as_secs_f64())
    };
    let times = (0..STEPS).map(&mut step).collect::<Result<Vec<_>>>()?;
    let mean = times.iter().sum::<f64>() / STEPS as f64;
    println!(
        "{running} running, {waiting} waiting, {kv_blocks_cached} blocks cached: median {:.0} µs a step, mean {mean:.0}",
        median(times)
    );
    Ok(())
}

fn resident_megabytes() -> f64 {
    let process = sysinfo::get_current_pid().ok();
    let system = sysinfo::System::new_all();
    process.and_then(|id| system.process(id)).map_or(f64::NAN, |process| process.memory() as f64 / 1e6)
}

pub fn run() -> Result<()> {
    let mut engine = engine(2 * RUNNING * PROMPT)?;
    for (from, to) in [(0, 10_000), (10_000, 50_000), (50_000, 100_000)] {
        finish(&mut engine, from..to)?;
        println!("after {to} requests: {:.1} MB", resident_megabytes());
    }
    [(0, 0), (10_000, 0), (0, 10_000)].into_iter().try_for_each(|(waiting, finished)| time_steps(waiting, finished))
}
