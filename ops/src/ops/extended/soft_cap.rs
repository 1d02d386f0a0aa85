use crate::conformance::{Case, Tolerance};
use crate::ops::{TILE_EDGES, check_positive, soft_capped};
use crate::{Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `cap * tanh(x / cap)`, element by element.
pub struct SoftCap;

/// The arguments of [`SoftCap`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SoftCapArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// The magnitude that no result exceeds. It is above 0.
    pub cap: f32,
}

impl<'a> SoftCapArgs<'a> {
    /// `x`, bent to stay within `±cap`.
    pub fn new(x: &'a Tensor, cap: f32) -> Self {
        Self { x, cap }
    }
}

impl Op for SoftCap {
    const NAME: &'static str = "SoftCap";
    type Args<'a> = SoftCapArgs<'a>;
    type Output = Tensor;
    crate::exportable!(SoftCapArgs { x, cap });

    #[inline]
    fn validate(args: &SoftCapArgs<'_>) -> Result<TensorSpec> {
        check_positive("cap", args.cap)?;
        args.x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(args: &SoftCapArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let out = host.tensor(args.x)?.floats().iter().map(|&x| soft_capped(x.into(), args.cap) as f32).collect();
        HostTensor::from_f32(args.x.shape(), out)
    }

    fn tolerance(_: &SoftCapArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, (rows, cols): (usize, usize), deviation: f32| {
            Case::new(format!("{rows}x{cols}{name}"), move |trial| {
                let x = trial.tensor(rows, cols, deviation)?;
                [30.0, 1.5].into_iter().try_for_each(|cap| trial.check::<Self>(SoftCapArgs::new(&x, cap)))
            })
        };
        let plain = |shape| case("", shape, 20.0);
        let mut cases = Vec::from(TILE_EDGES.map(plain));
        // A tanh made of exponentials cancels near zero, and overflows far from it.
        cases.extend([case("-small", (2, 64), 0.5), case("-saturated", (2, 64), 4000.0)]);
        // Logits may have more bits than a device's other tensors.
        cases.push(Case::new("3x65-logits", |trial| {
            let values = trial.values(3 * 65, 8.0);
            let logits = trial.logits_of(3, 16.0, &values)?;
            trial.check::<Self>(SoftCapArgs::new(&logits, 30.0))
        }));
        cases.extend([plain((1, 256_000)).real_shape(), plain((16, 262_144)).real_shape().large()]);
        cases
    }
}

crate::register_op!(SoftCap);
