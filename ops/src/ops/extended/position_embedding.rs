use crate::conformance::{Case, Tolerance, WeightFormat};
use crate::ops::{PREFILL_TOKENS, WIDEST_HIDDEN};
use crate::{DType, Error, Host, HostTensor, Op, Result, Shape, Step, Tensor, TensorSpec, Weight, WeightRole};

/// Row `i` of the output is the row of a dense or quantised table that the position of the step's token `i` names.
pub struct PositionEmbedding;

/// The arguments of [`PositionEmbedding`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PositionEmbeddingArgs<'a> {
    /// `[positions, features]`, in the role [`WeightRole::Embedding`].
    pub table: &'a Weight,
    /// Gives the positions.
    pub step: &'a Step,
}

impl<'a> PositionEmbeddingArgs<'a> {
    /// The rows of `table` for the positions of `step`.
    pub fn new(table: &'a Weight, step: &'a Step) -> Self {
        Self { table, step }
    }
}

impl Op for PositionEmbedding {
    const NAME: &'static str = "PositionEmbedding";
    type Args<'a> = PositionEmbeddingArgs<'a>;
    type Output = Tensor;
    crate::exportable!(PositionEmbeddingArgs { table, step });

    #[inline]
    fn validate(args: &PositionEmbeddingArgs<'_>) -> Result<TensorSpec> {
        let (table, position) = (args.table.shape_for("table", WeightRole::Embedding)?, args.step.max_position());
        if position as usize >= table.rows() {
            return Err(Error::shape("table", table, format!("a row for position {position}")));
        }
        Ok(TensorSpec::floats(Shape::new(args.step.rows(), table.cols())))
    }

    fn reference(args: &PositionEmbeddingArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (table, cols) = (host.weight(args.table), args.table.shape().cols());
        let mut out = vec![0.0; args.step.rows() * cols];
        out.chunks_mut(cols).zip(args.step.positions()).for_each(|(row, &at)| table.read_row(at as usize, row));
        HostTensor::from_f32(Shape::new(args.step.rows(), cols), out)
    }

    fn tolerance(_: &PositionEmbeddingArgs<'_>) -> Tolerance {
        Tolerance::CONVERSION
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, format: WeightFormat, rows: usize, cols: usize, spans: &'static [(usize, usize)]| {
            Case::new(format!("{format}-{rows}x{cols}-{name}"), move |trial| {
                let table = trial.weight(Shape::new(rows, cols), format, WeightRole::Embedding)?;
                let step = trial.step(spans)?;
                trial.check::<Self>(PositionEmbeddingArgs::new(&table, &step))
            })
        };
        let f32 = WeightFormat::Dense(DType::F32);
        vec![
            case("first", WeightFormat::BF16, 1, 1, &[(0, 1)]),
            case("prefill-33", WeightFormat::Dense(DType::F16), 33, 31, &[(0, 33)]),
            case("chunk", WeightFormat::BF16, 300, 96, &[(250, 31)]),
            case("ragged", WeightFormat::Q4, 70, 128, &[(69, 1), (3, 5)]),
            case("last", f32, 1024, 768, &[(1023, 1)]).real_shape(),
            case("ragged", f32, 1024, 768, &[(0, 40), (257, 1), (1001, 3)]).real_shape(),
            case("prefill-512", WeightFormat::BF16, PREFILL_TOKENS, WIDEST_HIDDEN, &[(0, PREFILL_TOKENS)])
                .real_shape()
                .large(),
        ]
    }
}

crate::register_op!(PositionEmbedding);
