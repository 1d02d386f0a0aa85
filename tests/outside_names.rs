//! A program that has its own `Gelu` and `Qwen2ForCausalLM`, as one written before opsel had them does.

use opsel::cpu::{Cpu, CpuTensor};
use opsel::models::*;
use opsel::ops::conformance::{Case, Tolerance};
use opsel::ops::*;
use opsel::proof::{ConformOptions, Goldens, Verdict, conform, gate};
use own::*;

/// Imported by a glob, so that a built-in of the same name at a crate's root would be ambiguous.
mod own {
    pub struct Gelu;
}

impl Op for Gelu {
    const NAME: &'static str = "Gelu";
    type Args<'a> = &'a Tensor;
    type Output = Tensor;

    fn validate(x: &&Tensor) -> Result<TensorSpec> {
        x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(x: &&Tensor, host: &mut Host<'_>) -> Result<HostTensor> {
        HostTensor::from_f32(x.shape(), host.tensor(x)?.floats().iter().map(|x| x / (1.0 + (-1.7 * x).exp())).collect())
    }

    fn tolerance(_: &&Tensor) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        vec![Case::new("own", |trial| trial.tensor(3, 7, 1.0).and_then(|x| trial.check::<Self>(&x)))]
    }
}

struct ByTanh;

impl Provider<Gelu> for ByTanh {
    type Device = Cpu;
    const NAME: &'static str = "by-tanh";

    fn run(call: &Call<'_, Cpu>, x: &&Tensor) -> Result<CpuTensor> {
        let values = call.tensor(x)?.values();
        let mut out = call.device().floats(values.len())?;
        out.values_mut().iter_mut().zip(values).for_each(|(out, x)| *out = x * (1.0 + (0.85 * x).tanh()) / 2.0);
        Ok(out)
    }
}

register_op!(Gelu);
register_provider!(ByTanh: Gelu);
register_architecture!("Qwen2ForCausalLM", "qwen2", |config| -> Result<decoder::Decoder> {
    Err(config.error("architectures", "reached the outside architecture"))
});

#[test]
fn the_outside_op_keeps_its_name_its_cases_and_its_providers() {
    let context = Context::open(&ContextOptions::new("cpu")).unwrap();
    let results = |op| conform(&context, &ConformOptions::default().op(op)).unwrap().results;
    let own: Vec<_> = results("Gelu").into_iter().map(|it| (it.op, it.provider, it.case, it.reason)).collect();
    assert_eq!(own, [("Gelu", "by-tanh", "own".to_owned(), None)]);

    let built_in = results("opsel::Gelu");
    assert!(built_in.iter().any(|it| it.provider == "portable"));
    assert!(built_in.iter().all(|it| it.op == "opsel::Gelu" && it.provider != "by-tanh" && it.case != "own"));
}

#[test]
fn the_built_in_op_still_serves_built_in_models() {
    let checkpoint = Checkpoint::open("fixtures/tiny-gpt2").unwrap();
    let goldens = Goldens::open("goldens/tiny-gpt2".as_ref()).unwrap();
    for (disabled, verdict, selections) in [("Gelu:*", Verdict::Pass, 256 * 2), ("opsel::Gelu:*", Verdict::Fail, 0)] {
        let context = Context::open(&ContextOptions::new("cpu").disable(disabled)).unwrap();
        let report = gate(&context, &checkpoint, Some(&goldens), &EngineOptions::default()).unwrap();
        let counts = ["opsel::Gelu", "Gelu"].map(|op| report.stats.selections(op));
        assert_eq!((report.verdict, counts), (verdict, [selections, 0]), "{report}");
    }
}

#[test]
fn the_outside_architecture_wins_by_name_and_by_model_type() {
    for config in [r#"{"architectures": ["Qwen2ForCausalLM"]}"#, r#"{"model_type": "qwen2"}"#] {
        let error = Checkpoint::from_files([("config.json", config.as_bytes())]).unwrap_err().to_string();
        assert!(error.contains("reached the outside architecture"), "{error}");
    }
    assert_eq!(architectures().iter().filter(|name| **name == "Qwen2ForCausalLM").count(), 1);
}
