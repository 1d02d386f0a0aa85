//! A quantised form of a fixture beside a dense one that has the same values.

use serde_json::{Value, json};

use crate::expected::REDUCED;
use crate::form::{Form, Tensor};

/// The tensors of a module, each under what follows its name, and the values that they stand for.
pub type Quantised = (Vec<(&'static str, Tensor)>, Vec<f32>);

pub struct Twins {
    pub packed: Form,
    pub dense: Form,
}

impl Twins {
    /// Quantises each projection, which `quantise` gets with its module's name.
    pub fn of(fixture: impl Fn() -> Form, config: Value, quantise: impl Fn(&str, &Tensor) -> Quantised) -> Self {
        let (mut packed, mut dense) = (fixture().tensors(), fixture().tensors());
        for (name, tensor) in dense.iter_mut().filter(|(name, it)| name.contains("_proj") && it.shape.len() > 1) {
            let module = name.trim_end_matches(".weight");
            let (parts, values) = quantise(module, tensor);
            packed.remove(name);
            packed.extend(parts.into_iter().map(|(suffix, part)| (format!("{module}{suffix}"), part)));
            *tensor = Tensor::new("F32", &tensor.shape, values);
        }
        Self {
            packed: fixture().set(json!({"quantization_config": config})).edit_tensors(|tensors| *tensors = packed),
            dense: fixture().edit_tensors(|tensors| *tensors = dense),
        }
    }

    /// The reference reads both as the same floats, so it gives the same bits. The CPU's kernels come within `limit`.
    #[track_caller]
    pub fn assert_agree_within(&self, limit: f64) {
        let logprobs = |form: &Form, flags: &[&str]| {
            form.run().args(flags).prompt_ids(&[1, 17, 203, 88, 45, 260, 9]).steps(1).output().logprobs.remove(0)
        };
        let expected = logprobs(&self.dense, &["--device", "reference"]);
        assert_eq!(logprobs(&self.packed, &["--device", "reference"]), expected);
        let found = logprobs(&self.packed, &["--strict"]);
        for expected in &expected[..3] {
            let close = found.iter().any(|it| it.id == expected.id && (it.logprob - expected.logprob).abs() < limit);
            assert!(close, "{expected:?} is not among {found:?}");
        }
    }

    #[track_caller]
    pub fn assert_agree(&self) {
        self.assert_agree_within(REDUCED);
    }
}

pub fn mistral() -> Form {
    Form::of("mistral")
}

pub fn raw(dtype: &str, shape: &[usize], bytes: impl IntoIterator<Item = u8>) -> Tensor {
    Tensor { dtype: dtype.to_owned(), shape: shape.to_vec(), bytes: bytes.into_iter().collect() }
}

/// `config` with these fields added or replaced.
pub fn with(mut config: Value, fields: Value) -> Value {
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}
