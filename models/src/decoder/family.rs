//! How a family's decoder differs from Llama's.

use super::LayerInputs;

/// The wiring of a [`Decoder`](super::Decoder). The default is Llama's.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Family {
    /// What the checkpoint calls each module.
    pub names: Names,
    /// The kind of every norm.
    pub norm: NormKind,
    /// How a layer's two branches meet the residual stream.
    pub residual: Residual,
    /// Whether each head of the queries and keys has an RMS norm before it turns.
    pub qk_norm: bool,
    /// Whether the projections of queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the projection out of attention has one.
    pub output_bias: bool,
    /// Whether the MLP's projections have them.
    pub mlp_bias: bool,
    /// How a token's position enters.
    pub positions: Positions,
    /// The layers that have the `sliding_window`, unless the config has `layer_types`.
    pub windows: Windows,
    /// Gives those layers an unscaled RoPE of this base, unless `rope_parameters` has a section for them.
    pub sliding_rope_theta: Option<f64>,
    /// What attention scores are multiplied by, in place of 1 ÷ √`head_dim`.
    pub attention_scale: Option<f64>,
    /// What embeddings are multiplied by.
    pub embedding_scale: Option<f64>,
    /// What each branch is multiplied by before it is added to the residual stream.
    pub residual_scale: Option<f64>,
    /// A tensor in each layer whose one value multiplies the stream after that layer.
    pub layer_scale: Option<&'static str>,
    /// What logits are multiplied by.
    pub logit_scale: Option<f64>,
    /// Logits then become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f64>,
    /// An embedding for each layer, which it adds after its MLP.
    pub layer_inputs: Option<LayerInputs>,
    /// Whether it [asks for keys and values in `f32`](crate::KvSpec::with_f32).
    pub f32_kv: bool,
    /// A mixture in place of the MLP.
    pub experts: Option<Experts>,
}

/// What a norm computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormKind {
    /// An RMS norm.
    #[default]
    Rms,
    /// An RMS norm whose weight is one more than what is stored.
    RmsPlusOne,
    /// A layer norm, with a bias.
    Layer,
}

/// How the token mixer and the MLP are added to the residual stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residual {
    /// One after the other, each behind a norm.
    #[default]
    Sequential,
    /// The same, and each one's output passes a norm too. These are the names of those two.
    Sandwich([&'static str; 2]),
    /// One after the other, with norms on their outputs only. These are the names of those two.
    NormsAfter([&'static str; 2]),
    /// Both read the layer's input, each through its own norm.
    Parallel,
    /// Both read the layer's input through attention's norm.
    ParallelOneNorm,
}

/// How a token's position enters the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Positions {
    /// RoPE on whole heads.
    #[default]
    Rope,
    /// RoPE on the share of each head that `partial_rotary_factor` gives.
    PartialRope,
    /// A row of the table of this name, added to the embedding.
    Learned(&'static str),
}

/// The layers that have a sliding window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Windows {
    /// None. A config that asks for a window is refused.
    #[default]
    Never,
    /// Those from this index on.
    From(usize),
    /// All but the last of each run of this many.
    AllButEvery(usize),
}

/// A mixture of gated MLPs, of which each token passes `num_experts_per_tok` out of `num_local_experts`. Their inner size
/// is `moe_intermediate_size`, or else `intermediate_size`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// The module that holds `gate`, which is the router, and `experts.N`.
    pub module: &'static str,
    /// An expert's gate, up and down projections.
    pub projections: [&'static str; 3],
    /// Whether the probabilities of the chosen experts are made to sum to 1.
    pub normalise: bool,
    /// The layers that have a plain MLP instead.
    pub dense_layers: Vec<usize>,
}

impl Default for Experts {
    fn default() -> Self {
        let projections = ["gate_proj", "up_proj", "down_proj"];
        Self { module: "mlp", projections, normalise: true, dense_layers: Vec::new() }
    }
}

/// The names of a checkpoint's modules, and how their tensors are laid out. The default is Llama's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Names {
    /// What comes before every name but the head's. A checkpoint may leave it out.
    pub base: &'static str,
    /// The table of tokens.
    pub embedding: &'static str,
    /// The list of layers. The names from `attention_norm` on are those within a layer.
    pub layers: &'static str,
    /// The norm after the last layer.
    pub final_norm: &'static str,
    /// The projection to logits.
    pub head: &'static str,
    /// The norm before the token mixer.
    pub attention_norm: &'static str,
    /// The projections of queries, keys and values.
    pub qkv: Qkv,
    /// The norms of queries and of keys.
    pub qk_norm: [&'static str; 2],
    /// The projection out of attention.
    pub output: &'static str,
    /// The norm before the MLP.
    pub mlp_norm: &'static str,
    /// The projections into the MLP.
    pub up: Up,
    /// The projection out of it.
    pub down: &'static str,
    /// Tensors that may be stored and have no part in the model.
    pub ignored: &'static [&'static str],
    /// Whether a layer's matrices are stored as `[inputs, outputs]`.
    pub transposed: bool,
    /// For a family whose [`NormKind::RmsPlusOne`] weights MLX stores with the one added: a convolution in some layer.
    /// MLX stores that as `[channels, width, 1]`, which tells its checkpoints apart.
    pub mlx_witness: Option<&'static str>,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            base: "model.",
            embedding: "embed_tokens",
            layers: "layers",
            final_norm: "norm",
            head: "lm_head",
            attention_norm: "input_layernorm",
            qkv: Qkv::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            qk_norm: ["self_attn.q_norm", "self_attn.k_norm"],
            output: "self_attn.o_proj",
            mlp_norm: "post_attention_layernorm",
            up: Up::Gated(["mlp.gate_proj", "mlp.up_proj"]),
            down: "mlp.down_proj",
            ignored: &[],
            transposed: false,
            mlx_witness: None,
        }
    }
}

/// How the projections of queries, keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Qkv {
    /// As three modules.
    Apart([&'static str; 3]),
    /// As one, whose outputs are all the queries, then the keys, then the values.
    Stacked(&'static str),
    /// As one, whose outputs are the queries, key and value of each KV head in turn.
    ByHead(&'static str),
}

/// The projections into an MLP, and how they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Up {
    /// The gate and the up projection, as two modules.
    Gated([&'static str; 2]),
    /// The same as one module, whose outputs start with the gate's.
    Stacked(&'static str),
    /// One projection, with no gate.
    Plain(&'static str),
}
