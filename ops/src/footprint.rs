//! What a model's weights will take on a device, worked out before any is copied.

use crate::erased::typed;
use crate::reference::Reference;
use crate::{Context, ContextOptions, HostWeight, REFERENCE_DEVICE, Result, WeightRole};

/// A weight that a model is going to prepare, for [`Device::weight_bytes`](crate::Device::weight_bytes).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedWeight {
    /// The weight as the device will get it. Its format and shape are real, but its values may not be.
    pub host: HostWeight,
    /// A role for each time that it is prepared. A tied table has two.
    pub roles: Vec<WeightRole>,
    /// Whether its product is the model's logits.
    pub makes_logits: bool,
}

impl Context {
    /// The bytes that the weights which `load` prepares would take on this device, for a model with this many tokens.
    ///
    /// `load` is given a context of the `reference` device, where no weight is copied.
    pub fn plan_weights(&self, vocabulary: usize, load: impl FnOnce(&Self) -> Result<()>) -> Result<u64> {
        let dry = Self::open(&ContextOptions::new(REFERENCE_DEVICE))?;
        let ledger = &typed::<Reference>(dry.device()?)?.ledger;
        ledger.replace(Some(Vec::new()));
        load(&dry)?;

        let mut weights: Vec<PlannedWeight> = Vec::new();
        for (host, role) in ledger.take().unwrap_or_default() {
            // Only what has a row for each token is tied, which spares comparing every pair of a mixture's experts.
            let spans_vocabulary = host.shape().rows() == vocabulary;
            let makes_logits = spans_vocabulary && role == WeightRole::Matmul;
            match spans_vocabulary.then(|| weights.iter_mut().find(|known| known.host.is_same(&host))).flatten() {
                Some(tied) => {
                    tied.roles.push(role);
                    tied.makes_logits |= makes_logits;
                }
                None => weights.push(PlannedWeight { host, roles: vec![role], makes_logits }),
            }
        }
        let device = self.device()?;
        let bytes = |mut planned: PlannedWeight| -> Result<u64> {
            if matches!(&planned.host, HostWeight::Ggml(ggml) if !device.reads_ggml(ggml.kind())) {
                planned.host = planned.host.widened()?;
            }
            Ok(device.weight_bytes(&planned))
        };
        weights.into_iter().map(bytes).sum()
    }
}

impl HostWeight {
    /// Whether both are the same stored matrix, read in the same way, as the two roles of a tied table are.
    pub fn is_same(&self, other: &Self) -> bool {
        // Scales may have been converted for each role.
        let equal = |a: &[u8], b: &[u8]| std::ptr::eq(a, b) || a == b;
        let is_read_alike = || match (self, other) {
            (Self::Dense(a), Self::Dense(b)) => a.dtype() == b.dtype(),
            (Self::Affine(a), Self::Affine(b)) => {
                (a.bits(), a.group_size(), a.scales().dtype()) == (b.bits(), b.group_size(), b.scales().dtype())
                    && equal(a.scales().bytes(), b.scales().bytes())
                    && equal(a.biases().bytes(), b.biases().bytes())
            }
            (Self::Ggml(a), Self::Ggml(b)) => {
                a.kind() == b.kind() && (0..a.shape().rows()).all(|row| equal(&a.blocks(row), &b.blocks(row)))
            }
            _ => false,
        };
        self.address() == other.address() && self.shape() == other.shape() && is_read_alike()
    }

    /// Where its first bytes lie.
    pub(crate) fn address(&self) -> *const u8 {
        match self {
            Self::Dense(tensor) => tensor.bytes().as_ptr(),
            Self::Affine(affine) => affine.codes().bytes().as_ptr(),
            Self::Ggml(ggml) => ggml.stored_row(0).as_ptr(),
        }
    }
}
