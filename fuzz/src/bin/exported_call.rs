//! An input is the two files of an exported call, which then runs on the CPU.
#![no_main]

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use opsel_cpu::Cpu;
use opsel_fuzz::{has_seed, seed, two_files};
use opsel_ops::extended::{CausalConv, ExpertMatmul, GatedDeltaRule, LatentAttention, MixExperts, RouteExperts};
use opsel_ops::*;
use opsel_proof::{ConformOptions, conform};

const FILES: [&str; 2] = ["call.json", "call.safetensors"];
const MAX_SEED_BYTES: usize = 1 << 15;

static IS_SEEDING: AtomicBool = AtomicBool::new(true);

/// Only a call that fails is exported.
struct Failing;

impl<O: Op> Provider<O> for Failing {
    type Device = Cpu;
    const NAME: &'static str = "failing";

    fn available(_: &Cpu) -> Result<(), Unavailable> {
        if IS_SEEDING.load(Relaxed) { Ok(()) } else { Err(Unavailable::new("the seeds are written")) }
    }

    fn run(_: &Call<'_, Cpu>, _: &O::Args<'_>) -> Result<<O::Output as Output>::On<Cpu>> {
        Err(Error::input("it always fails"))
    }
}

// These have tensors, weights, caches, states, steps and frequencies among their arguments.
macro_rules! seeded_ops {
    ($($op:ident)+) => {
        $(register_provider!(Failing: $op);)+
        const OPS: &[&str] = &[$(stringify!($op)),+];
    };
}

seeded_ops!(Add CausalConv Embedding ExpertMatmul GatedDeltaRule GatherRows LatentAttention Matmul MixExperts
    PagedAttention ReshapeAndCache RmsNorm RopeCosSinCache RouteExperts);

fn cpu() -> Context {
    Context::open(&ContextOptions::new("cpu").threads(1)).unwrap()
}

fn seeds() {
    let context = cpu();
    // They take a while to make, and the fuzzer keeps them.
    for op in OPS.iter().filter(|op| !has_seed("exported_call", &format!("{op} "))) {
        let cases = registry::op(op).unwrap().cases();
        for case in cases.iter().filter(|case| !case.is_large() && !case.is_real_shape()).take(2) {
            let folder = tempfile::tempdir().unwrap();
            conform(&context, &ConformOptions::default().op(*op).case(case.id()).export(folder.path())).unwrap();
            let [Ok(call), Ok(tensors)] = FILES.map(|name| fs::read(folder.path().join(name))) else { continue };
            if tensors.len() <= MAX_SEED_BYTES {
                let name = format!("{op} {}", case.id().replace('/', " "));
                seed("exported_call", &name, &[call, vec![0], tensors].concat());
            }
        }
    }
    IS_SEEDING.store(false, Relaxed);
}

thread_local!(static CPU: Context = cpu());

libfuzzer_sys::fuzz_target!(init: seeds(), |input: &[u8]| {
    let folder = two_files(input, FILES);
    CPU.with(|context| drop(conform(context, &ConformOptions::default().from(folder.path()))));
});
