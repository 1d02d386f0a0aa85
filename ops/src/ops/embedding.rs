use super::{PAST_128_MIB, PREFILL_TOKENS, WIDEST_HIDDEN};
use crate::conformance::{Case, Tolerance, Trial, WeightFormat};
use crate::{
    Error, GgmlType, Host, HostTensor, Op, Result, Sequence, Shape, Step, Tensor, TensorSpec, Weight, WeightRole,
};

/// Row `i` of the output is the row of a dense or quantised table that the step's token `i` names.
pub struct Embedding;

/// The arguments of [`Embedding`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EmbeddingArgs<'a> {
    /// `[vocabulary, features]`, in the role [`WeightRole::Embedding`].
    pub table: &'a Weight,
    /// Gives the tokens.
    pub step: &'a Step,
}

impl<'a> EmbeddingArgs<'a> {
    /// The rows of `table` for the tokens of `step`.
    pub fn new(table: &'a Weight, step: &'a Step) -> Self {
        Self { table, step }
    }
}

impl Op for Embedding {
    const NAME: &'static str = "Embedding";
    type Args<'a> = EmbeddingArgs<'a>;
    type Output = Tensor;
    crate::exportable!(EmbeddingArgs { table, step });

    #[inline]
    fn validate(args: &EmbeddingArgs<'_>) -> Result<TensorSpec> {
        let (table, token) = (args.table.shape_for("table", WeightRole::Embedding)?, args.step.max_token());
        if token as usize >= table.rows() {
            return Err(Error::input(format!("token id {token} is past the vocabulary of {}", table.rows())));
        }
        Ok(TensorSpec::floats(Shape::new(args.step.rows(), table.cols())))
    }

    fn reference(args: &EmbeddingArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let table = host.weight(args.table);
        let shape = Shape::new(args.step.rows(), table.shape().cols());
        let mut out = vec![0.0; shape.elements()];
        for (row, &token) in out.chunks_mut(shape.cols()).zip(args.step.tokens()) {
            table.read_row(token as usize, row);
        }
        HostTensor::from_f32(shape, out)
    }

    fn tolerance(_: &EmbeddingArgs<'_>) -> Tolerance {
        Tolerance::CONVERSION
    }

    fn cases() -> Vec<Case> {
        let case = |format: WeightFormat, vocabulary: usize, cols: usize, tokens: usize| {
            Case::new(format!("{format}-{vocabulary}x{cols}-t{tokens}"), move |trial| {
                let table = trial.weight(Shape::new(vocabulary, cols), format, WeightRole::Embedding)?;
                check_tokens(trial, &table, tokens)
            })
        };
        let mut cases = Vec::new();
        for &format in WeightFormat::DENSE {
            cases.extend([case(format, 1, 1, 1), case(format, 33, 31, 33), case(format, 321, 96, 31)]);
        }
        cases.extend(WeightFormat::AFFINE.iter().map(|&format| case(format, 33, 256, 32)));
        cases.extend(GgmlType::ALL.iter().map(|&kind| case(WeightFormat::Ggml(kind), 33, 512, 5).real_shape()));
        for format in [WeightFormat::BF16, WeightFormat::Q4] {
            cases.push(Case::new(format!("{format}-unaligned"), move |trial| {
                let table = trial.unaligned_weight(Shape::new(33, 128), format, WeightRole::Embedding)?;
                check_tokens(trial, &table, 5)
            }));
            cases.push(case(format, 49152, 576, 70).real_shape());
            cases.push(case(format, 1000, 4096, 1).real_shape());
        }
        cases.push(case(WeightFormat::BF16, 100, WIDEST_HIDDEN, PREFILL_TOKENS).real_shape().large());
        cases.extend(PAST_128_MIB.map(|(format, rows, cols)| case(format, rows, cols, 16).real_shape().large()));
        // Ids that fit neither 16 bits nor a bf16.
        cases.push(case(WeightFormat::BF16, 151_936, 32, 16));
        cases
    }
}

/// Looks up the last row, then the first, then random ones.
fn check_tokens(trial: &mut Trial<'_>, table: &Weight, count: usize) -> Result<()> {
    let (vocabulary, round) = (table.shape().rows(), trial.round());
    let random = std::iter::repeat_with(|| trial.below(vocabulary));
    let tokens =
        [vocabulary - 1, 0].into_iter().chain(random).skip(round).take(count).map(|token| token as u32).collect();
    let step = Step::new(vec![Sequence::new(tokens, 0)], trial.block_size())?;
    trial.check::<Embedding>(EmbeddingArgs::new(table, &step))
}

crate::register_op!(Embedding);
