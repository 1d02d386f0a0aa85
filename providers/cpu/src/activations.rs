//! The device option `activations`.

use std::sync::Once;

use opsel_ops::{DeviceOptions, Error, Result};

use crate::panels::{Float, Format};
use crate::simd::has_bf16_instruction;

/// What meets bf16 weights in a product.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activations {
    /// f32, by a user who may not know of the choice.
    Default,
    F32,
    Bf16,
}

impl Activations {
    pub(crate) const OPTION: &str = "activations";

    pub(crate) fn of(options: &DeviceOptions) -> Result<Self> {
        match options.get::<String>(Self::OPTION)?.as_deref() {
            None => Ok(Self::Default),
            Some("f32") => Ok(Self::F32),
            Some("bf16") => {
                if !has_bf16_instruction() {
                    tracing::warn!("this CPU has no bf16 instructions, so activations=bf16 gains no speed");
                }
                Ok(Self::Bf16)
            }
            Some(other) => Err(Error::input(format!("device option activations={other}: expected f32 or bf16"))),
        }
    }

    /// Mentions the option, once in a process, if it would speed up a weight of this format.
    pub(crate) fn suggest_bf16_for(self, format: Format) {
        static SUGGESTED: Once = Once::new();
        if self == Self::Default && format == Format::Dense(Float::Bf16) && has_bf16_instruction() {
            SUGGESTED.call_once(|| {
                tracing::info!(
                    "this CPU has bf16 instructions: --device-opt activations=bf16 makes prompts and batches faster, \
                     in the reduced precision class"
                );
            });
        }
    }
}
