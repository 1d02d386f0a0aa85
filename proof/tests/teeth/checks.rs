//! The checks against devices that are wrong on purpose.

mod device;
mod experts;
mod extended;
mod faults;
mod kernels;
mod latent;
mod recurrent;

use std::path::Path;

use opsel_models::{Checkpoint, EngineOptions, Request, RopePath};
use opsel_ops::{Context, ContextOptions, Precision};
use opsel_proof::*;

use crate::faults::{CHEATS, FAULTS, Fault};

const FIXTURES: [&str; 5] = ["tiny-mistral", "tiny-mistral-no-window", "tiny-mistral-4bit", "tiny-llama", "tiny-qwen3"];

fn faults() -> impl Iterator<Item = &'static Fault> {
    [FAULTS, extended::FAULTS, experts::FAULTS, latent::FAULTS, recurrent::FAULTS].into_iter().flatten()
}

struct Bench {
    bf16: bool,
    planted: &'static str,
    fixture: &'static str,
    rope: RopePath,
}

impl Bench {
    fn honest(bf16: bool, fixture: &'static str) -> Self {
        Self { bf16, planted: "", fixture, rope: RopePath::Cache }
    }

    fn with(fault: &Fault, bf16: bool) -> Self {
        let rope = if fault.op == "RopeNeox" { RopePath::Direct } else { RopePath::Cache };
        Self { bf16, planted: fault.name, fixture: fault.fixture, rope }
    }

    fn context(&self) -> Context {
        let options = ContextOptions::new("rig").device_option("bf16", self.bf16.to_string());
        Context::open(&options.device_option("planted", self.planted)).unwrap()
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint::open(Path::new("../../../fixtures").join(self.fixture)).unwrap()
    }

    fn gate(&self) -> GateReport {
        let goldens = Goldens::open(&Path::new("../../../goldens").join(self.fixture)).unwrap();
        gate(&self.context(), &self.checkpoint(), Some(&goldens), &EngineOptions::default().rope(self.rope)).unwrap()
    }

    fn diff(&self) -> DiffReport {
        let checkpoint = self.checkpoint();
        let request = Request::new(long_prompt(&checkpoint).unwrap()[..70].to_vec(), 12);
        diff(&self.context(), &checkpoint, &[request], &EngineOptions::default().rope(self.rope)).unwrap()
    }
}

#[test]
fn conformance_catches_every_fault_in_both_classes_and_blames_no_honest_provider() {
    for (fault, bf16) in faults().flat_map(|fault| [(fault, false), (fault, true)]) {
        let options = ConformOptions::default().op(fault.op);
        let report = conform(&Bench::with(fault, bf16).context(), &options).unwrap();
        let failures: Vec<_> = report.results.iter().filter(|result| result.status == CaseStatus::Failed).collect();
        assert_eq!(report.verdict, Verdict::Fail, "{} with bf16 {bf16}", fault.name);
        assert!(failures.iter().all(|result| result.provider == fault.name && result.worst.is_some()), "{report}");

        let (case, rerun) = (&failures[0].case, failures[0].rerun.as_ref().unwrap());
        assert_eq!(*rerun, format!("opsel conform --device rig --op {} --case {case}", fault.op));
        let alone = conform(&Bench::with(fault, bf16).context(), &options.case(case)).unwrap();
        assert_eq!((alone.failed, alone.passed), (1, 1), "{alone}");
        assert_eq!(alone.results[0].reason, failures[0].reason);
    }
}

#[test]
fn the_gate_and_diff_catch_what_the_documented_table_says() {
    let mut table = String::new();
    let mut named = [0, 0];
    for fault in faults() {
        let columns = [false, true].map(|bf16| {
            let bench = Bench::with(fault, bf16);
            let (gate, wrong) = (bench.gate(), bench.diff().first_wrong);
            assert!(gate.proof.holds, "{gate}");
            assert!(wrong.iter().all(|call| (call.op, call.provider) == (fault.op, fault.name)), "{wrong:?}");
            named[usize::from(bf16)] += usize::from(gate.verdict == Verdict::Fail && wrong.is_some());
            [gate.verdict == Verdict::Fail, wrong.is_some(), gate.divergent > 0]
        });
        let cell = |check: usize| match (columns[0][check], columns[1][check]) {
            (true, true) => "yes",
            (true, false) => "f32 only",
            (false, true) => "bf16 only",
            (false, false) => "no",
        };
        table += &format!("| `{}` | `{}` | yes | {} | {} | {} |\n", fault.name, fault.op, cell(0), cell(1), cell(2));
    }
    assert!(FAULTS.len() >= 15 && named.iter().all(|&count| count >= 12), "{named:?}\n{table}");
    let page = std::fs::read_to_string("../../../docs/checks.md").unwrap().replace("\r\n", "\n");
    assert!(page.contains(&table), "docs/checks.md should have:\n{table}");
}

#[test]
fn right_numbers_do_not_excuse_computing_on_the_host_or_declining_one_call() {
    for (cheat, problem) in
        CHEATS.iter().zip(["bytes went to the host", "declined by declines-one-call 1×: not this one"])
    {
        let report = Bench::with(cheat, false).gate();
        assert_eq!((report.verdict, report.passed, report.stats.fallbacks()), (Verdict::Fail, 16, 0), "{report}");
        assert!(matches!(&report.proof.problems[..], [only] if only.contains(problem)), "{report}");
    }
}

#[test]
fn an_honest_device_passes_all_three_checks_in_f32_and_in_bf16() {
    for (bf16, precision) in [(false, Precision::Full), (true, Precision::Reduced)] {
        let report = conform(&Bench::honest(bf16, "").context(), &ConformOptions::default().large(bf16)).unwrap();
        assert_eq!((report.verdict, report.declined, report.not_run.is_empty()), (Verdict::Pass, 0, bf16), "{report}");
        for bench in FIXTURES.map(|fixture| Bench::honest(bf16, fixture)) {
            let (gate, diff) = (bench.gate(), bench.diff());
            assert_eq!((gate.verdict, gate.precision), (Verdict::Pass, precision), "{gate}");
            assert_eq!((diff.verdict, diff.worst.len(), diff.fallbacks), (Verdict::Pass, 11, 0), "{diff}");
        }
    }
}

#[test]
fn two_gates_at_once_each_get_exact_counts() {
    let start = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        for (fixture, layers) in [("tiny-mistral-32-layers", 32), ("tiny-llama", 2)] {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                let report = Bench::honest(false, fixture).gate();
                assert_eq!(report.verdict, Verdict::Pass, "{report}");
                assert_eq!(report.stats.selections("PagedAttention"), layers * 256);
                assert_eq!(report.stats.selections("Matmul"), (7 * layers + 1) * 256);
            });
        }
    });
}

#[test]
fn the_proof_needs_a_run_and_exactly_the_declared_calls() {
    let bench = Bench::honest(false, "tiny-llama");
    let (context, requests) = (bench.context(), [Request::new(vec![1, 2, 3], 2)]);
    let mut engine =
        opsel_models::Engine::load(&context, &bench.checkpoint(), &EngineOptions::default(), &requests).unwrap();
    let idle = BackendProof::new(engine.op_counts(), engine.usage(), &context.stats());
    assert_eq!(idle.problems, ["no forward pass ran, which proves nothing"]);

    engine.generate(&requests, |_| {}).unwrap();
    assert!(BackendProof::new(engine.op_counts(), engine.usage(), &context.stats()).holds);
    let one_more = engine.op_counts().clone().per_pass::<opsel_ops::Add>(1);
    let proof = BackendProof::new(&one_more, engine.usage(), &context.stats());
    assert_eq!(proof.problems, ["Add ran 8 times, but the model declares 10"]);
}
