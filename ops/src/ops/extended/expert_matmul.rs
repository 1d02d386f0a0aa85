use std::collections::BTreeSet;
use std::fmt;

use super::route_experts::{check_ids, random_ids, read_ids};
use crate::conformance::{Case, Tolerance, WeightFormat};
use crate::ops::check_vector;
use crate::ops::matmul::{product, rounded};
use crate::{
    Cost, DType, Error, Feature, GgmlType, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole,
};

/// A [`Matmul`](crate::Matmul) for each expert that each token goes to. The output is `[tokens, chosen * outputs]`, and
/// part `j` of row `t` is `x · weightᵀ` with the weight of expert `ids[t][j]`.
///
/// Only the chosen experts need be read. `x` may be rounded wherever a `Matmul` with that weight may round it.
pub struct ExpertMatmul;

impl ExpertMatmul {
    /// A call has [`biases`](ExpertMatmulArgs::biases).
    pub const BIASES: Feature = Feature::new("biases");
}

/// The arguments of [`ExpertMatmul`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ExpertMatmulArgs<'a> {
    /// `[tokens, inputs]`, which all of a token's experts read, or `[tokens, chosen * inputs]`, with a part for each.
    pub x: &'a Tensor,
    /// Each `[outputs, inputs]`, in the role [`WeightRole::Matmul`].
    pub experts: &'a [Weight],
    /// `[tokens, chosen]`, from [`RouteExperts`](super::RouteExperts): each is below the number of experts.
    pub ids: &'a Tensor,
    /// `[1, experts * outputs]`, in the role [`WeightRole::Vector`]: what is added to each expert's product in turn.
    pub biases: Option<&'a Weight>,
}

impl<'a> ExpertMatmulArgs<'a> {
    /// `x`, through the `experts` that `ids` names.
    pub fn new(x: &'a Tensor, experts: &'a [Weight], ids: &'a Tensor) -> Self {
        Self { x, experts, ids, biases: None }
    }

    /// Adds each expert's own bias to its product.
    pub fn with_biases(self, biases: Option<&'a Weight>) -> Self {
        Self { biases, ..self }
    }

    /// `[outputs, inputs]`.
    #[inline]
    pub fn expert_shape(&self) -> Shape {
        self.experts.first().map_or(Shape::new(0, 0), Weight::shape)
    }

    /// Where in `x` the input starts for the id at this index of `ids`, counted row by row.
    #[inline]
    pub fn input_start(&self, index: usize) -> usize {
        let inputs = self.expert_shape().cols();
        inputs * if self.x.cols() == inputs { index / self.ids.cols() } else { index }
    }
}

impl fmt::Debug for ExpertMatmulArgs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { x, experts, ids, biases } = *self;
        let mut fields = f.debug_struct("ExpertMatmulArgs");
        fields.field("x", x).field("experts", &Alike(experts)).field("ids", ids).field("biases", &biases).finish()
    }
}

impl Op for ExpertMatmul {
    const NAME: &'static str = "ExpertMatmul";
    type Args<'a> = ExpertMatmulArgs<'a>;
    type Output = Tensor;
    crate::exportable!(ExpertMatmulArgs { x, experts, ids; biases });

    #[inline]
    fn validate(args: &ExpertMatmulArgs<'_>) -> Result<TensorSpec> {
        let (x, shape) = (args.x.float_shape("x")?, common_shape("experts", args.experts)?);
        check_vector("biases", args.biases, args.experts.len() * shape.rows())?;
        let (chosen, inputs) = (check_ids(args.ids, x.rows())?, shape.cols());
        if x.cols() != inputs && x.cols() != chosen * inputs {
            return Err(Error::shape("x", x, format!("rows of {inputs}, or of {chosen} such parts")));
        }
        Ok(TensorSpec::floats(Shape::new(x.rows(), chosen * shape.rows())))
    }

    #[inline]
    fn features(args: &Self::Args<'_>) -> impl Iterator<Item = Feature> {
        args.biases.map(|_| Self::BIASES).into_iter()
    }

    fn reference(args: &ExpertMatmulArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        products(args, host, false)
    }

    fn rounded_reference(args: &ExpertMatmulArgs<'_>, host: &mut Host<'_>) -> Result<Option<HostTensor>> {
        products(args, host, true).map(Some)
    }

    fn cost(args: &ExpertMatmulArgs<'_>, host: &mut Host<'_>) -> Result<Cost> {
        let chosen = BTreeSet::from_iter(read_ids(host, args.ids, args.experts.len())?);
        let weights: Vec<_> = chosen.into_iter().map(|id| &args.experts[id]).chain(args.biases).collect();
        let flops = 2 * args.ids.shape().elements() as u64 * args.expert_shape().elements() as u64;
        Ok(Cost::reading(&[args.x]).with_weights(&weights).with_flops(flops))
    }

    fn tolerance(_: &ExpertMatmulArgs<'_>) -> Tolerance {
        Tolerance::ACCUMULATION
    }

    fn cases() -> Vec<Case> {
        let with = |has_biases: bool, format: WeightFormat, sizes: [usize; 4], tokens: &'static [usize]| {
            let ([experts, chosen, outputs, inputs], name) = (sizes, if has_biases { "-biases" } else { "" });
            Case::new(format!("{format}-{chosen}-of-{experts}-n{outputs}-k{inputs}{name}"), move |trial| {
                let expert = |_| trial.weight(Shape::new(outputs, inputs), format, WeightRole::Matmul);
                let weights: Vec<_> = (0..experts).map(expert).collect::<Result<_>>()?;
                let biases = has_biases.then(|| trial.values(experts * outputs, 1.0));
                let biases = biases.map(|biases| trial.vector_of(DType::BF16, biases)).transpose()?;
                for (&tokens, parts) in tokens.iter().flat_map(|tokens| [(tokens, 1), (tokens, chosen)]) {
                    let x = trial.tensor(tokens, parts * inputs, 1.0)?;
                    let ids = random_ids(trial, tokens, experts, chosen)?;
                    trial.check::<Self>(ExpertMatmulArgs::new(&x, &weights, &ids).with_biases(biases.as_ref()))?;
                }
                Ok(())
            })
        };
        let case = |format, sizes, tokens| with(false, format, sizes, tokens);
        let mut cases = vec![
            case(WeightFormat::BF16, [1, 1, 32, 32], &[1, 2]),
            case(WeightFormat::BF16, [4, 4, 33, 31], &[1, 5]),
            // Ids that a bf16 cannot hold.
            case(WeightFormat::BF16, [300, 8, 8, 32], &[9]),
        ];
        cases.extend(WeightFormat::DENSE.iter().map(|&format| case(format, [5, 2, 31, 33], &[1, 33])));
        cases.extend(WeightFormat::AFFINE.iter().map(|&format| case(format, [5, 3, 33, 256], &[1, 7])));
        cases.extend(
            WeightFormat::blocks().map(|(format, len)| case(format, [3, 2, 33, 2 * len], &[1, 17]).real_shape()),
        );
        for format in [WeightFormat::BF16, WeightFormat::Q4] {
            cases.push(case(format, [8, 2, 128, 1024], &[1, 40]).real_shape());
            // The experts of Qwen3-30B-A3B, as few of them as pass 128 MiB in bf16.
            cases.push(case(format, [44, 8, 768, 2048], &[1, 3]).real_shape().large());
        }
        cases.extend([
            case(WeightFormat::BF16, [8, 8, 1024, 64], &[512]).real_shape().large(),
            with(true, WeightFormat::BF16, [5, 2, 31, 33], &[1, 33]),
            with(true, WeightFormat::Q4, [5, 3, 33, 256], &[1, 7]),
            with(true, WeightFormat::BF16, [8, 4, 64, 2880], &[1, 9]).real_shape(),
            with(true, WeightFormat::Ggml(GgmlType::MXFP4), [8, 4, 64, 2880], &[1, 9]).real_shape(),
            // The experts of GPT-OSS-20B, as few of them as pass 128 MiB.
            with(true, WeightFormat::BF16, [9, 4, 2880, 2880], &[1, 3]).real_shape().large(),
        ]);
        cases
    }
}

/// The shape that all of `weights` have, in the role [`WeightRole::Matmul`].
#[inline]
pub(super) fn common_shape(argument: &'static str, weights: &[Weight]) -> Result<Shape> {
    let shape = weights.first().ok_or_else(|| Error::input(format!("`{argument}` is empty")))?.shape();
    for weight in weights {
        if weight.shape_for(argument, WeightRole::Matmul)? != shape {
            return Err(Error::shape(argument, weight.shape(), format!("{shape}, like the first")));
        }
    }
    Ok(shape)
}

/// Shows many weights as their number and the first of them.
pub(super) struct Alike<'a>(pub(super) &'a [Weight]);

impl fmt::Debug for Alike<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.len())?;
        self.0.first().map_or(Ok(()), |first| write!(f, " × {first:?}"))
    }
}

fn products(args: &ExpertMatmulArgs<'_>, host: &mut Host<'_>, round: bool) -> Result<HostTensor> {
    let (x, ids) = (host.tensor(args.x)?, read_ids(host, args.ids, args.experts.len())?);
    let (x, outputs, inputs) = (x.floats(), args.expert_shape().rows(), args.expert_shape().cols());
    let mut out = vec![0.0; ids.len() * outputs];
    for (id, expert) in args.experts.iter().enumerate().filter(|(id, _)| ids.contains(id)) {
        let (weight, served) = (host.weight(expert), (0..ids.len()).filter(|&index| ids[index] == id));
        let x: Vec<_> = served.clone().flat_map(|index| &x[args.input_start(index)..][..inputs]).copied().collect();
        let x = round.then(|| rounded(&x, weight)).flatten().unwrap_or(x);
        for (index, row) in served.zip(product(&x, weight)?.floats().chunks(outputs)) {
            out[index * outputs..][..outputs].copy_from_slice(row);
        }
    }
    if let Some(biases) = args.biases.map(|biases| host.weight(biases).floats()) {
        for (out, id) in out.chunks_mut(outputs).zip(ids) {
            out.iter_mut().zip(&biases[id * outputs..]).for_each(|(out, bias)| *out += bias);
        }
    }
    HostTensor::from_f32(Shape::new(args.x.rows(), args.ids.cols() * outputs), out)
}

crate::register_op!(ExpertMatmul);
