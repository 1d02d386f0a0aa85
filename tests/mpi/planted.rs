//! Faults that a rank has when its environment names them.

use std::cell::Cell;
use std::time::Duration;
use std::{env, process, thread};

use opsel::cpu::{Cpu, CpuTensor};
use opsel::models::blocks::GatedMlp;
use opsel::models::decoder::{Branch, Decoder, Family, Forward, Layer, Needs, Scope};
use opsel::models::{Config, OpCounts, Reduction, register_architecture};
use opsel::ops::extended::{AllReduce, AllReduceArgs};
use opsel::ops::{Call, Provider, Result, Unavailable, register_provider};

/// The fault of this rank. With `none` it has the planted provider, which then works.
const FAULT: &str = "FAULT";
/// A rank is lost in the middle of a pass, after this many sums.
const HEALTHY_SUMS: usize = 9;

fn fault() -> String {
    env::var(FAULT).unwrap_or_default()
}

pub fn before_the_command() {
    match &*fault() {
        "never-starts" => stall(),
        // It agrees to nothing and answers nothing, but ends as MPI wants.
        "finalises" => {
            opsel::mpi::Job::join(Duration::from_secs(900)).unwrap().finish();
            process::exit(0);
        }
        _ => {}
    }
}

fn stall() -> ! {
    loop {
        thread::park();
    }
}

struct Planted;

thread_local! {
    static SUMS: Cell<usize> = const { Cell::new(0) };
}

impl Provider<AllReduce> for Planted {
    type Device = Cpu;
    const NAME: &'static str = "planted";
    const PRIORITY: i32 = 100;

    fn available(_: &Cpu) -> Result<(), Unavailable> {
        env::var(FAULT).map(drop).map_err(|_| Unavailable::new("no fault is planted"))
    }

    fn run(call: &Call<'_, Cpu>, args: &AllReduceArgs<'_>) -> Result<CpuTensor> {
        let (own, is_due) = (call.tensor(args.x)?.values(), SUMS.replace(SUMS.get() + 1) == HEALTHY_SUMS);
        match &*fault() {
            "panics" if is_due => panic!("the planted panic"),
            "dies" if is_due => {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap()
            }
            "stalls" if is_due => stall(),
            "leaves" if is_due => process::exit(0),
            _ => {}
        }
        let mut sum = call.device().floats(own.len())?;
        sum.values_mut().copy_from_slice(own);
        if fault() != "sends-nothing" {
            call.sum_over_ranks(sum.values_mut())?;
        }
        if fault() == "keeps-its-own" {
            sum.values_mut().copy_from_slice(own);
        }
        Ok(sum)
    }
}

register_provider!(Planted: AllReduce);

/// An MLP that its author has split, with or without a mistake.
#[derive(Debug, PartialEq)]
struct OwnMlp(usize);

impl Branch for OwnMlp {
    fn needs(&self) -> Needs {
        Needs::new(GatedMlp::op_counts(false))
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        Some(Reduction::op_counts())
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (inner, hidden) = (self.0, scope.hidden_size());
        let down = scope.projection("mlp.down_proj", inner, hidden, false)?;
        let own = scope.own_features(inner, down.grain())?;
        let input =
            |module| scope.linear_of(module, &scope.projection(module, hidden, inner, false)?.outputs(own.clone())?);
        let (gate, up) = (input("mlp.gate_proj")?, input("mlp.up_proj")?);
        let down = match &*fault() {
            "wrong-split" => scope.summed_output("down_proj", &down, 0..own.len())?,
            _ => scope.summed_output("down_proj", &down, own)?,
        };
        let mlp = GatedMlp::new(gate, up, scope.site("activation")?, down)?;
        Ok(Box::new(move |x, _| mlp.forward(x)))
    }
}

fn own_llama(config: &Config) -> Result<Decoder> {
    let inner = config.size("intermediate_size")?;
    Decoder::parse_with(config, Family::default(), |layer| Ok(Layer::new(layer.attention()?, OwnMlp(inner))))
}

register_architecture!("OwnLlamaForCausalLM", "own_llama", own_llama);
