//! The open set of architectures, and what each tells the engine.

use std::any::Any;

use opsel_ops::{Context, DType, Error, KvCache, Result, Shape, Step, Tensor};

use crate::{Config, Loader, OpCounts};

pub(crate) const MAX_LAYERS: usize = 1024;

/// A kind of model, with its `config.json` resolved.
///
/// Register it with [`register_architecture!`](crate::register_architecture).
pub trait Architecture: Any + Send + Sync {
    /// What the engine and the backend proof need to know, from the config alone.
    fn spec(&self) -> ModelSpec;

    /// Reads the weights and interns the call sites.
    ///
    /// It should do nothing else, for it also runs once as the checkpoint opens, on the `reference` device where no
    /// weight is copied. That finds a missing or misshapen tensor before any real device has spent time or memory.
    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>>;

    /// The calls that it makes beside those of its spec when it is split over ranks, or why it cannot be. It then loads only
    /// its [`Loader::share`] of the weights, and makes its logits with [`Loader::head`].
    fn calls_when_split(&self) -> Result<OpCounts> {
        Err(Error::input("its architecture does not say how"))
    }
}

/// A model whose weights are on a device.
pub trait Model {
    /// One forward pass, which reads nothing back to the host. `caches` has one cache for each [`KvSpec`].
    ///
    /// Returns the logits of the step's [`logit_rows`](Step::logit_rows), or `None` when it has none.
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>>;

    /// Lets a device replay this model's steps, which skips [`Model::forward`]. Steps with equal keys must make the same
    /// calls with the same arguments but for the step itself, so most models return `Some(0)`.
    fn replay_key(&self, _step: &Step) -> Option<u64> {
        None
    }
}

/// The keys and values that one layer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvSpec {
    /// Key and value heads.
    pub kv_heads: usize,
    /// Features in a head.
    pub head_dim: usize,
    /// How many tokens a query sees, itself included, or `None` for all.
    pub window: Option<usize>,
    /// Whether the model asks for `f32`.
    pub f32: bool,
}

impl KvSpec {
    /// A layer that sees every earlier token.
    pub fn new(kv_heads: usize, head_dim: usize) -> Self {
        Self { kv_heads, head_dim, window: None, f32: false }
    }

    /// Sets the sliding window. Blocks wholly behind it go back to the pool.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Asks for keys and values in `f32`, for a model that rounding them changes. Such a model runs wholly in `f32`,
    /// or the engine refuses the device.
    pub fn with_f32(self, f32: bool) -> Self {
        Self { f32, ..self }
    }

    pub(crate) fn dtype(&self, context: &Context, widest: bool) -> DType {
        if self.f32 || widest { context.widest_kv_dtype() } else { context.kv_dtype() }
    }
}

/// What a model declares about itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSpec {
    /// Token ids run from 0 to below this, and a row of logits is this long.
    pub vocab_size: usize,
    /// The most tokens that a sequence may feed.
    pub max_positions: usize,
    /// One entry for each attention layer.
    pub kv_layers: Vec<KvSpec>,
    /// The shape of each state that it keeps for a sequence.
    pub state_layers: Vec<Shape>,
    /// How often it calls each op.
    pub op_counts: OpCounts,
}

impl ModelSpec {
    /// A spec of these parts.
    pub fn new(vocab_size: usize, max_positions: usize, kv_layers: Vec<KvSpec>, op_counts: OpCounts) -> Self {
        Self { vocab_size, max_positions, kv_layers, state_layers: Vec::new(), op_counts }
    }

    /// Declares the fixed-size `f32` states of its recurrent layers, which [`Loader::state`] gives by their index.
    pub fn with_state_layers(self, state_layers: Vec<Shape>) -> Self {
        Self { state_layers, ..self }
    }

    pub(crate) fn check(&self, name: &str) -> Result<()> {
        let is_empty = |layer: &KvSpec| layer.kv_heads == 0 || layer.head_dim == 0 || layer.window == Some(0);
        if self.kv_layers.len() > MAX_LAYERS {
            return Err(Error::input(format!("{name} has {} layers; the limit is {MAX_LAYERS}", self.kv_layers.len())));
        }
        if self.vocab_size == 0 || self.max_positions == 0 || self.kv_layers.iter().any(is_empty) {
            return Err(Error::input(format!("{name} declares a vocabulary, length, KV shape or window of 0")));
        }
        if self.state_layers.iter().any(|shape| shape.rows() == 0 || shape.cols() == 0) {
            return Err(Error::input(format!("{name} declares a state with no elements")));
        }
        Ok(())
    }
}

/// Registers an architecture, so that every command can run it.
///
/// It takes the name in `architectures`, the `model_type` that stands in when that field is absent, and a function from
/// `&Config` to a `Result` of an [`Architecture`]. That type must be `PartialEq`: two configs mean the same model when
/// they resolve to equal values, which is how goldens are matched to a checkpoint.
///
/// It wins over a built-in architecture of the same name or `model_type`.
#[macro_export]
macro_rules! register_architecture {
    ($name:expr, $model_type:expr, $parse:expr $(,)?) => {
        $crate::__private::inventory::submit! {
            $crate::__private::Registration::new($name, $model_type, ::core::module_path!(), |config| {
                $crate::__private::Resolved::with(config, $parse)
            })
        }
    };
}

/// The names of all registered architectures, sorted.
pub fn architectures() -> Vec<&'static str> {
    let mut names: Vec<_> = inventory::iter::<Registration>().map(|entry| entry.name).collect();
    names.sort_unstable();
    names.dedup();
    names
}

#[doc(hidden)]
pub struct Registration {
    pub(crate) name: &'static str,
    model_type: &'static str,
    module: &'static str,
    pub(crate) parse: fn(&Config) -> Result<Resolved>,
}

inventory::collect!(Registration);

impl Registration {
    pub const fn new(
        name: &'static str,
        model_type: &'static str,
        module: &'static str,
        parse: fn(&Config) -> Result<Resolved>,
    ) -> Self {
        Self { name, model_type, module, parse }
    }

    fn is_built_in(&self) -> bool {
        self.module.starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"))
    }

    /// The one architecture that `config` names, whole but in any letter case.
    pub(crate) fn find(config: &Config) -> Result<&'static Self> {
        let entries = inventory::iter::<Self>();
        let names: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let (key, named, mut found): (_, _, Vec<_>) = if !names.is_empty() {
            let found =
                entries.filter(|entry| names.iter().any(|name| name.eq_ignore_ascii_case(entry.name))).collect();
            ("architectures", names.join(", "), found)
        } else if let Some(model_type) = config.get::<String>("model_type")? {
            let found = entries.filter(|entry| entry.model_type == model_type).collect();
            ("model_type", model_type, found)
        } else {
            return Err(config.error("architectures", "is missing, and so is `model_type`"));
        };
        if !found.iter().all(|entry| entry.is_built_in()) {
            found.retain(|entry| !entry.is_built_in());
        }
        if found.iter().any(|entry| names.iter().any(|name| name == entry.name)) {
            found.retain(|entry| names.iter().any(|name| name == entry.name));
        }
        let problem = match found[..] {
            [entry] => return Ok(entry),
            [] => "which is not supported",
            _ => "which matches more than one registration",
        };
        let supported = architectures().join(", ");
        Err(config.error(key, format!("names {named}, {problem}; the supported architectures are {supported}")))
    }
}

#[doc(hidden)]
pub struct Resolved {
    pub(crate) architecture: Box<dyn Architecture>,
    equals: fn(&dyn Any, &dyn Any) -> bool,
}

impl Resolved {
    pub fn with<A: Architecture + PartialEq>(config: &Config, parse: impl Fn(&Config) -> Result<A>) -> Result<Self> {
        let equals = |a: &dyn Any, b: &dyn Any| a.downcast_ref::<A>() == b.downcast_ref::<A>();
        Ok(Self { architecture: Box::new(parse(config)?), equals })
    }

    pub(crate) fn equals(&self, other: &Self) -> bool {
        (self.equals)(&*self.architecture, &*other.architecture)
    }
}
