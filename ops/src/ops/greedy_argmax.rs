use super::{PREFILL_TOKENS, TILE_EDGES};
use crate::conformance::{Case, Tolerance};
use crate::{Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// The column of each row's largest value, as `[rows, 1]` ids. On a tie the lowest column wins.
///
/// A row that holds a NaN, or whose largest value is infinite, gives [`GreedyArgmax::NO_TOKEN`]. Greedy decoding
/// downloads only ids, so nothing else would stop a model that has broken down.
pub struct GreedyArgmax;

impl GreedyArgmax {
    /// The id of a row that no token may be chosen from.
    pub const NO_TOKEN: u32 = u32::MAX;
}

/// The arguments of [`GreedyArgmax`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GreedyArgmaxArgs<'a> {
    /// `[rows, vocabulary]`.
    pub logits: &'a Tensor,
}

impl<'a> GreedyArgmaxArgs<'a> {
    /// The best token of each row of `logits`.
    pub fn new(logits: &'a Tensor) -> Self {
        Self { logits }
    }
}

impl Op for GreedyArgmax {
    const NAME: &'static str = "GreedyArgmax";
    type Args<'a> = GreedyArgmaxArgs<'a>;
    type Output = Tensor;
    crate::exportable!(GreedyArgmaxArgs { logits });

    #[inline]
    fn validate(args: &GreedyArgmaxArgs<'_>) -> Result<TensorSpec> {
        Ok(TensorSpec::ids(Shape::new(args.logits.float_shape("logits")?.rows(), 1)))
    }

    fn reference(args: &GreedyArgmaxArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let logits = host.tensor(args.logits)?;
        let id = |row: &[f32]| {
            let best = (1..row.len()).fold(0, |best, col| if row[col] > row[best] { col } else { best });
            if row[best].is_finite() && !row.iter().any(|logit| logit.is_nan()) { best as u32 } else { Self::NO_TOKEN }
        };
        let ids = logits.floats().chunks(args.logits.cols()).map(id).collect();
        HostTensor::from_u32(Shape::new(args.logits.rows(), 1), ids)
    }

    fn tolerance(_: &GreedyArgmaxArgs<'_>) -> Tolerance {
        Tolerance::EXACT
    }

    fn cases() -> Vec<Case> {
        // Every value is negative, so zeros in a tile's padding would win. `winners` gives each row's best columns.
        let case = |id: &str, rows: usize, cols: usize, winners: fn(usize, usize, usize) -> Vec<usize>| {
            Case::new(format!("{rows}x{cols}{id}"), move |trial| {
                let mut values: Vec<_> = trial.values(rows * cols, 1.0).iter().map(|value| value - 8.0).collect();
                for (row, values) in values.chunks_mut(cols).enumerate() {
                    winners(row, trial.below(cols), cols).into_iter().for_each(|col| values[col] = -1.0);
                }
                let logits = trial.tensor_of(rows, cols, values)?;
                trial.check::<Self>(GreedyArgmaxArgs::new(&logits))
            })
        };
        let anywhere = |(rows, cols)| case("", rows, cols, |_, random, _| vec![random]);
        let mut cases = Vec::from(TILE_EDGES.map(anywhere));
        cases.extend([
            case("-ends", 2, 321, |row, _, cols| vec![row * (cols - 1)]),
            case("-all-equal", 1, 70, |_, _, cols| (0..cols).collect()),
            // The later column of a tie lies in an earlier SIMD lane, in another tile, or in another thread's share.
            case("-ties", 8, 320, |row, _, cols| vec![7 + row, [8, 16, 32, 33, 64, 160, 256, cols - 1][row]]),
            case("-ties", 2, 49152, |_, random, cols| vec![random / 2, cols / 2 + random / 2]).real_shape(),
        ]);
        // The runner-up comes first, and is the very next value below the winner in the device's type.
        cases.push(Case::new("8x320-nearest-rival", |trial| {
            let (dtype, mut values) = (trial.activation_dtype(), trial.values(8 * 320, 2.0));
            let mut below = (0..24).rev().map(|bits| 9.0 - 0.5f32.powi(bits));
            let rival = below.find(|&value| value < 9.0 && dtype.round(value) == value).unwrap_or(8.0);
            for (row, values) in values.chunks_mut(320).enumerate() {
                (values[row], values[40 * row + 16]) = (rival, 9.0);
            }
            let logits = trial.tensor_of(8, 320, values)?;
            trial.check::<Self>(GreedyArgmaxArgs::new(&logits))
        }));
        cases.extend([not_finite(321), not_finite(49152).real_shape(), of_a_product().real_shape()]);
        cases.extend([(1, 32768), (1, 151_936)].map(anywhere).map(Case::real_shape));
        cases.push(anywhere((PREFILL_TOKENS, 16384)).real_shape().large());
        cases
    }
}

/// Rows that give no token, between rows that do.
fn not_finite(cols: usize) -> Case {
    Case::new(format!("9x{cols}-not-finite"), move |trial| {
        let (mut values, anywhere) = (trial.values(9 * cols, 1.0), trial.below(cols));
        values[7 * cols..8 * cols].fill(f32::NEG_INFINITY);
        for (row, col, value) in [
            (0, 0, f32::NAN),
            (1, cols - 1, f32::NAN),
            // Compared by its bits, a NaN with its sign set is the smallest value.
            (3, anywhere, -f32::NAN),
            (4, anywhere, f32::INFINITY),
            // A model may rule a token out.
            (5, anywhere, f32::NEG_INFINITY),
        ] {
            values[row * cols + col] = value;
        }
        let logits = trial.tensor_of(9, cols, values)?;
        trial.check::<GreedyArgmax>(GreedyArgmaxArgs::new(&logits))
    })
}

/// Logits as a model's head leaves them, which may be in `f32`. Each row's values round to the same `bf16`.
fn of_a_product() -> Case {
    Case::new("3x321-of-a-product", |trial| {
        let small = trial.values(3 * 321, 0.25);
        let logits = trial.logits_of(3, 1024.0, &small)?;
        trial.check::<GreedyArgmax>(GreedyArgmaxArgs::new(&logits))
    })
}

crate::register_op!(GreedyArgmax);
