//! RoPE's scaling, which GGUF states in keys or stores as tensors.

use opsel_ops::{Error, Result};
use serde_json::{Value, json};

use super::GgufTranslation;

const TYPE: &str = "rope.scaling.type";
const ORIGINAL_LENGTH: &str = "rope.scaling.original_context_length";
const MAGNITUDE: &str = "rope.scaling.attn_factor";
const FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";

impl GgufTranslation<'_> {
    /// Sets `partial_rotary_factor`, for an architecture whose RoPE may turn only a part of each head.
    pub fn partial_rope(&mut self) -> Result<()> {
        let head_dim = self.dimension("head_dim") as f64;
        let turned = self.optional_size("rope.dimension_count")?.map_or(head_dim, |turned| turned as f64);
        // The product is rounded down when it is read.
        let share = turned / head_dim;
        self.set("partial_rotary_factor", if share * head_dim < turned { share.next_up() } else { share });
        Ok(())
    }

    /// Sets a field within `rope_scaling`, which is made if the file has no scaling.
    pub fn set_in_rope(&mut self, field: &str, value: impl Into<Value>) {
        let scaling = self.fields.entry("rope_scaling").or_insert(Value::Null);
        if !scaling.is_object() {
            *scaling = json!({"rope_type": "default"});
        }
        scaling[field] = value.into();
    }

    /// Leaves the scaling to the layers without a window. The others get a plain RoPE of the base `theta`, unless the
    /// file gives them another. The result is in `rope_parameters`.
    pub fn local_rope(&mut self, theta: f64) -> Result<()> {
        let global_theta = self.fields.remove("rope_theta");
        self.set_in_rope("rope_theta", global_theta);
        let local = json!({"rope_theta": self.positive("rope.freq_base_swa")?.unwrap_or(theta)});
        let global = self.fields.remove("rope_scaling");
        self.set("rope_parameters", json!({"full_attention": global, "sliding_attention": local}));
        Ok(())
    }

    /// The config's `rope_scaling`. Its tensors are taken out.
    pub(super) fn rope_scaling(&mut self) -> Result<Value> {
        // The second is the older name. A factor of 0 stands for none.
        let factor = self.get::<f64>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0 && factor != 1.0);
        let has_lists = self.tensor(LONG_FACTORS).is_some();
        let stated = match (self.get::<String>(TYPE)?.as_deref(), factor) {
            (None | Some("longrope"), None) if has_lists => self.longrope()?,
            (Some("longrope"), _) => {
                return Err(
                    self.error(TYPE, format!("is \"longrope\", which needs the tensor {LONG_FACTORS} and no factor"))
                );
            }
            (Some("none"), _) | (None | Some("linear" | "yarn"), None) => Value::Null,
            (None | Some("linear"), Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
            (Some("yarn"), Some(factor)) => self.yarn(factor)?,
            (Some(other), _) => {
                return Err(self.error(TYPE, format!("is {other:?}; none, linear, yarn and longrope are supported")));
            }
        };
        let name = [LONG_FACTORS, SHORT_FACTORS, FACTORS].into_iter().find(|name| self.tensor(name).is_some());
        match name {
            None => Ok(stated),
            // Llama 3's scaling is stored as its result, and this type of RoPE takes any such list.
            Some(FACTORS) if stated.is_null() => {
                let factors = self.require(FACTORS)?.values()?;
                Ok(json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "factor": 1.0}))
            }
            Some(name) => {
                Err(Error::input(format!("{}: tensor {name} does not fit RoPE's other scaling", self.label())))
            }
        }
    }

    fn longrope(&mut self) -> Result<Value> {
        let original = self.length(ORIGINAL_LENGTH)?.ok_or_else(|| self.missing(ORIGINAL_LENGTH))?;
        self.set("original_max_position_embeddings", original);
        Ok(json!({
            "rope_type": "longrope",
            "short_factor": self.require(SHORT_FACTORS)?.values()?,
            "long_factor": self.require(LONG_FACTORS)?.values()?,
            "attention_factor": self.positive(MAGNITUDE)?.unwrap_or(1.0),
        }))
    }

    fn yarn(&self, factor: f64) -> Result<Value> {
        Ok(json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": self.length(ORIGINAL_LENGTH)?,
            "attention_factor": self.positive(MAGNITUDE)?.map(|more| more * (1.0 + 0.1 * factor.max(1.0).ln())),
            "beta_fast": self.positive("rope.scaling.yarn_beta_fast")?,
            "beta_slow": self.positive("rope.scaling.yarn_beta_slow")?,
            "truncate": self.get::<bool>("rope.scaling.yarn_truncate")?,
        }))
    }
}
