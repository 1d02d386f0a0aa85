use super::TILE_EDGES;
use crate::conformance::{Case, Tolerance};
use crate::{Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// The column of each row's largest value, as `[rows, 1]` ids. On a tie the lowest column wins.
///
/// A row that holds a NaN gives some column of the row; which one is not defined.
pub struct GreedyArgmax;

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
        let best = |row: &[f32]| (1..row.len()).fold(0, |best, col| if row[col] > row[best] { col } else { best });
        let ids = logits.floats().chunks(args.logits.cols()).map(|row| best(row) as u32).collect();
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
        cases.extend([(1, 32768), (1, 151_936)].map(anywhere).map(Case::real_shape));
        cases
    }
}

crate::register_op!(GreedyArgmax);
