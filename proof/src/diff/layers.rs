//! How error adds up along the residual stream, which tells diffuse drift from one bad op.

use std::cell::RefCell;
use std::collections::BTreeMap;

use opsel_ops::conformance::Deviation;
use opsel_ops::fused::AddNorm;
use opsel_ops::{Add, CallEvent, HostTensor, Observer, Result, registry};
use serde::Serialize;

/// A layer's output on the device, against that of a run that was on the reference from its start.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerError {
    /// The number in its sites' names.
    pub layer: usize,
    /// The length of a row's error as a fraction of the row's, in the mean over all tokens.
    pub error: f32,
}

/// A step and a layer.
type Place = (u64, usize);

/// Keeps the last sum of each layer in each step, with its site.
#[derive(Default)]
pub(super) struct Residuals(RefCell<BTreeMap<Place, (String, HostTensor)>>);

/// The place and site of a call that gives a sum first.
fn sum_in<'a>(call: &'a CallEvent<'_>) -> Option<(Place, &'a str)> {
    let is_sum = [registry::name_of::<Add>(), registry::name_of::<AddNorm>()].contains(&call.op());
    let site = call.site().split('+').next().filter(|_| is_sum)?;
    Some(((call.step(), site.split('.').find_map(|part| part.parse().ok())?), site))
}

impl Observer for Residuals {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        if let Some((place, site)) = sum_in(call) {
            self.0.borrow_mut().insert(place, (site.to_owned(), call.outputs()?.swap_remove(0)));
        }
        Ok(())
    }
}

impl Residuals {
    pub(super) fn comparer(&self) -> Comparer {
        Comparer { device: self.0.take(), errors: RefCell::default() }
    }
}

/// Watches the reference's run.
pub(super) struct Comparer {
    device: BTreeMap<Place, (String, HostTensor)>,
    /// Of each row of each layer.
    errors: RefCell<BTreeMap<usize, Vec<f32>>>,
}

impl Observer for Comparer {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        let Some((place, site)) = sum_in(call) else { return Ok(()) };
        let Some((_, found)) = self.device.get(&place).filter(|(kept, _)| kept == site) else { return Ok(()) };
        let (expected, cols) = (call.outputs()?.swap_remove(0), found.shape().cols());
        for (expected, found) in expected.floats().chunks(cols).zip(found.floats().chunks(cols)) {
            let apart: f32 = expected.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f32 = expected.iter().map(|a| a * a).sum();
            self.errors.borrow_mut().entry(place.1).or_default().push((apart / size.max(f32::MIN_POSITIVE)).sqrt());
        }
        Ok(())
    }
}

impl Comparer {
    pub(super) fn errors(&self) -> Vec<LayerError> {
        let mean =
            |(layer, rows): (_, Vec<f32>)| LayerError { layer, error: rows.iter().sum::<f32>() / rows.len() as f32 };
        self.errors.take().into_iter().map(mean).collect()
    }
}

/// The warning for log-probs that are over half the gate's limit off: a few prompts this far off mean that one of the
/// gate's 16 may be twice as far.
pub(super) fn drift(layers: &[LayerError], logprobs: &Deviation) -> Option<String> {
    let Deviation { error, limit, .. } = *logprobs;
    let jump = layers.windows(2).find(|pair| pair[1].error > 4.0 * pair[0].error);
    let shape = match jump {
        Some(pair) => format!("the error jumps in layer {}", pair[1].layer),
        None if layers.is_empty() => "no site of a sum has a layer's number in its name".to_owned(),
        None => "no single layer causes it".to_owned(),
    };
    (error > limit / 2.0).then(|| {
        format!("each call is right, but log-probs are {error:.3} nats off, and the gate allows {limit}; {shape}")
    })
}
