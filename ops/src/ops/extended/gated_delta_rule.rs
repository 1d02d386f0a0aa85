use crate::conformance::{Case, Tolerance, Trial};
use crate::ops::{check_vector, dot, sigmoid};
use crate::{Cost, DType, Error, Host, HostTensor, Op, Result, Shape, StateCache, Step, Tensor, TensorSpec, Weight};

/// Linear attention by the gated delta rule. Each value head of each sequence keeps a matrix `S` of
/// `[key_dim, value_dim]`, and each token in turn fades it, corrects what it holds for the token's key, and reads it:
///
/// ```text
/// q = q / sqrt(Σ q² + 1e-6) / sqrt(key_dim)
/// k = k / sqrt(Σ k² + 1e-6)
/// S = S * exp(-exp(a_log) * softplus(a + dt_bias))
/// S = S + k ⊗ sigmoid(b) * (v - k · S)
/// output = q · S
/// ```
///
/// The output is `[tokens, value_heads * value_dim]`. Value head `h` takes `q` and `k` from key head
/// `h / (value_heads / key_heads)`. The state is `f32` on every device, since its errors add up over a sequence.
pub struct GatedDeltaRule;

/// The arguments of [`GatedDeltaRule`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GatedDeltaRuleArgs<'a> {
    /// `[tokens, 2 * key_heads * key_dim + value_heads * value_dim]`: all queries, then all keys, then all values.
    pub qkv: &'a Tensor,
    /// `[tokens, value_heads]`: how much each token fades the state.
    pub a: &'a Tensor,
    /// The same shape: how much each token corrects it.
    pub b: &'a Tensor,
    /// `[1, value_heads]`, in the role [`WeightRole::Vector`](crate::WeightRole::Vector).
    pub a_log: &'a Weight,
    /// The same shape and role.
    pub dt_bias: &'a Weight,
    /// The number of query heads, and of key heads. It divides the number of value heads.
    pub key_heads: usize,
    /// The layer's states, each `[value_heads * key_dim, value_dim]`.
    pub state: &'a StateCache,
    /// Gives the sequences and their slots.
    pub step: &'a Step,
}

impl<'a> GatedDeltaRuleArgs<'a> {
    /// What is added to the sum of squares of a query or a key, under the root.
    pub const EPSILON: f32 = 1e-6;

    /// Runs the tokens of `step` through their sequences' states.
    pub fn new(
        qkv: &'a Tensor,
        [a, b]: [&'a Tensor; 2],
        [a_log, dt_bias]: [&'a Weight; 2],
        key_heads: usize,
        state: &'a StateCache,
        step: &'a Step,
    ) -> Self {
        Self { qkv, a, b, a_log, dt_bias, key_heads, state, step }
    }

    /// The number of value heads.
    #[inline]
    pub fn value_heads(&self) -> usize {
        self.a.cols()
    }

    /// Features in a query or a key.
    #[inline]
    pub fn key_dim(&self) -> usize {
        self.state.layout().shape.rows() / self.value_heads()
    }

    /// Features in a value.
    #[inline]
    pub fn value_dim(&self) -> usize {
        self.state.layout().shape.cols()
    }
}

impl Op for GatedDeltaRule {
    const NAME: &'static str = "GatedDeltaRule";
    type Args<'a> = GatedDeltaRuleArgs<'a>;
    type Output = Tensor;
    crate::exportable!(GatedDeltaRuleArgs { qkv, a, b, a_log, dt_bias, key_heads, state, step });

    #[inline]
    fn validate(args: &GatedDeltaRuleArgs<'_>) -> Result<TensorSpec> {
        let (tokens, heads, key_heads) = (args.step.rows(), args.value_heads(), args.key_heads);
        if !heads.is_multiple_of(key_heads) {
            return Err(Error::input(format!("`key_heads` is {key_heads}, expected a divisor of {heads} value heads")));
        }
        let state = args.state.layout().shape;
        if !state.rows().is_multiple_of(heads) {
            return Err(Error::shape("state", state, format!("as many rows for each of {heads} value heads")));
        }
        let values = heads * args.value_dim();
        let features = 2 * key_heads * args.key_dim() + values;
        for (argument, tensor, cols) in [("qkv", args.qkv, features), ("a", args.a, heads), ("b", args.b, heads)] {
            if tensor.float_shape(argument)? != Shape::new(tokens, cols) {
                return Err(Error::shape(argument, tensor.shape(), Shape::new(tokens, cols)));
            }
        }
        check_vector("a_log", Some(args.a_log), heads)?;
        check_vector("dt_bias", Some(args.dt_bias), heads)?;
        args.state.check_step(args.step)?;
        Ok(TensorSpec::floats(Shape::new(tokens, values)))
    }

    fn reference(args: &GatedDeltaRuleArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (qkv, a, b) = (host.tensor(args.qkv)?, host.tensor(args.a)?, host.tensor(args.b)?);
        let (qkv, a, b) = (qkv.floats(), a.floats(), b.floats());
        let (a_log, dt_bias) = (host.weight(args.a_log).floats(), host.weight(args.dt_bias).floats());
        let (heads, key_dim, value_dim, mut out) = (args.value_heads(), args.key_dim(), args.value_dim(), Vec::new());
        let unit = |x: &[f32]| {
            let length = (dot(x, x) + f64::from(GatedDeltaRuleArgs::EPSILON)).sqrt();
            x.iter().map(|&x| f64::from(x) / length).collect::<Vec<_>>()
        };
        for sequence in args.step.sequences() {
            let mut state = host.read_state(args.state, sequence.state())?;
            for row in sequence.rows() {
                let (queries, rest) = qkv[row * args.qkv.cols()..].split_at(args.key_heads * key_dim);
                let (keys, values) = rest.split_at(queries.len());
                for (head, state) in state.chunks_mut(key_dim * value_dim).enumerate() {
                    let (at, start) = (row * heads + head, head / (heads / args.key_heads) * key_dim);
                    let (query, key) = (unit(&queries[start..][..key_dim]), unit(&keys[start..][..key_dim]));
                    let rate = f64::from(a_log[head]).exp() * softplus(f64::from(a[at]) + f64::from(dt_bias[head]));
                    update(state, &key, &values[head * value_dim..][..value_dim], (-rate).exp(), sigmoid(b[at]));
                    out.extend(recall(state, &query).iter().map(|sum| (sum / (key_dim as f64).sqrt()) as f32));
                }
            }
            host.write_state(args.state, sequence.state(), state)?;
        }
        HostTensor::from_f32(Shape::new(args.step.rows(), heads * value_dim), out)
    }

    fn cost(args: &GatedDeltaRuleArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        let cost = Cost::reading(&[args.qkv, args.a, args.b]).with_weights(&[args.a_log, args.dt_bias]);
        // Each token meets each element of the state three times: to recall, to correct and to read.
        let flops = 6 * args.step.rows() as u64 * args.state.layout().shape.elements() as u64;
        Ok(cost.with_flops(flops).with_state(args.state, args.step.sequences().len()))
    }

    fn tolerance(_: &GatedDeltaRuleArgs<'_>) -> Tolerance {
        Tolerance::ACCUMULATION
    }

    fn cases() -> Vec<Case> {
        const SMALL: [usize; 4] = [2, 4, 32, 32];
        const QWEN3_5: [usize; 4] = [16, 16, 128, 128];
        const QWEN3_NEXT: [usize; 4] = [16, 32, 128, 128];
        let case = |name, sizes, spans| Batch::new(sizes, spans).case(name);
        let mixed = || Batch::new(SMALL, &[(0, 9), (40, 1), (7, 70)]);
        vec![
            case("first-token", [1, 1, 8, 8], &[(0, 1)]),
            case("prefill-33", [1, 3, 24, 17], &[(0, 33)]),
            case("chunk-65", [2, 2, 17, 80], &[(31, 65)]),
            case("decode-batch", SMALL, &[(1, 1), (0, 1), (300, 1), (9, 1), (64, 1)]),
            case("wide-head", [1, 2, 256, 48], &[(5, 3), (0, 2)]),
            mixed().case("ragged"),
            // The sum of squares is near epsilon, and then nothing but epsilon.
            Batch { deviation: 2e-4, ..mixed() }.case("epsilon"),
            Batch { deviation: 0.0, ..Batch::new(SMALL, &[(0, 2), (40, 3)]) }.case("zero-keys"),
            // A plain softplus overflows, and so does a form in chunks that divides by the product of its fades.
            Batch { gates: 60.0, ..mixed() }.case("saturated-gates"),
            case("decode", QWEN3_5, &[(301, 1)]).real_shape(),
            case("ragged", QWEN3_NEXT, &[(0, 9), (257, 1), (20, 3)]).real_shape(),
            case("chunk-512", QWEN3_5, &[(512, 512)]).real_shape().large(),
        ]
    }
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `key · state`.
fn recall(state: &[f32], key: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; state.len() / key.len()];
    for (row, key) in state.chunks(sums.len()).zip(key) {
        sums.iter_mut().zip(row).for_each(|(sum, &held)| *sum += key * f64::from(held));
    }
    sums
}

fn update(state: &mut [f32], key: &[f64], value: &[f32], fade: f64, strength: f64) {
    let miss = |(&value, recalled): (&f32, f64)| strength * (f64::from(value) - fade * recalled);
    let misses: Vec<_> = value.iter().zip(recall(state, key)).map(miss).collect();
    for (row, key) in state.chunks_mut(value.len()).zip(key) {
        row.iter_mut().zip(&misses).for_each(|(held, miss)| *held = (fade * f64::from(*held) + key * miss) as f32);
    }
}

/// A ragged batch over random states.
struct Batch {
    /// Key heads, value heads, `key_dim` and `value_dim`.
    sizes: [usize; 4],
    spans: &'static [(usize, usize)],
    /// Of the queries and keys.
    deviation: f32,
    /// The deviation of `a` and `b`.
    gates: f32,
}

impl Batch {
    fn new(sizes: [usize; 4], spans: &'static [(usize, usize)]) -> Self {
        Self { sizes, spans, deviation: 1.0, gates: 1.0 }
    }

    fn case(self, name: &str) -> Case {
        let [key_heads, heads, key_dim, value_dim] = self.sizes;
        Case::new(format!("k{key_heads}x{key_dim}-v{heads}x{value_dim}-{name}"), move |trial| self.check(trial))
    }

    fn check(&self, trial: &mut Trial<'_>) -> Result<()> {
        let [key_heads, heads, key_dim, value_dim] = self.sizes;
        let (state, step) = trial.state_step(Shape::new(heads * key_dim, value_dim), self.spans)?;
        let (tokens, mut qkv) = (step.rows(), Vec::new());
        for _ in 0..tokens {
            // All queries and keys lean one way, as real ones do. Each token then corrects what the last one wrote, and
            // no product of a query with a key is so near zero that it has no digits left.
            qkv.extend(trial.values(2 * key_heads * key_dim, 1.0).iter().map(|x| self.deviation * (x + 1.5)));
            qkv.extend(trial.values(heads * value_dim, 1.0));
        }
        let qkv = trial.tensor_of(tokens, qkv.len() / tokens, qkv)?;
        let (a, mut b) = (trial.tensor(tokens, heads, self.gates)?, trial.values(tokens * heads, self.gates));
        // A token that forgets everything must write something, or its row of the state has no scale.
        b.iter_mut().for_each(|b| *b = b.max(-4.0));
        let b = trial.tensor_of(tokens, heads, b)?;
        // Some heads remember for hundreds of tokens, and some for one.
        let a_log = trial.vector_of(DType::BF16, (0..heads).map(|head| [-1.5, -5.0, 1.0][head % 3]).collect())?;
        let dt_bias = trial.values(heads, 0.25).iter().map(|x| x - 1.0).collect();
        let dt_bias = trial.vector_of(DType::BF16, dt_bias)?;
        let args = GatedDeltaRuleArgs::new(&qkv, [&a, &b], [&a_log, &dt_bias], key_heads, &state, &step);
        trial.check::<GatedDeltaRule>(args)
    }
}

crate::register_op!(GatedDeltaRule);
