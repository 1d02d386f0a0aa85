//! Rotary position embedding, by either of its two paths.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use opsel_ops::extended::{RopePartial, RopePartialArgs};
use opsel_ops::fused::{Angles, Part};
use opsel_ops::{
    Context, Error, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFrequencies, RopeFromCache, RopeFromCacheArgs,
    RopeNeox, RopeNeoxArgs, Site, Step, Tensor,
};

use crate::RopeConfig;

/// Where RoPE's angles come from. A partial rotation always reads a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopePath {
    /// From a table that [`RopeCosSinCache`] builds once, applied by [`RopeFromCache`].
    #[default]
    Cache,
    /// Computed in each call of [`RopeNeox`].
    Direct,
}

/// A model's rotary embedding, on the path that the user chose. A clone shares its table.
#[derive(Clone)]
pub struct Rope(Rc<Shared>);

struct Shared {
    context: Context,
    head_dim: usize,
    short: RopeFrequencies,
    /// With `longrope`: a length, and the frequencies of every sequence that is longer.
    long: Option<(usize, RopeFrequencies)>,
    /// The longest sequence of the engine's work.
    positions: Cell<usize>,
    path: RopePath,
    table: OnceCell<Tensor>,
}

impl Shared {
    fn long(&self) -> Option<&(usize, RopeFrequencies)> {
        self.long.as_ref().filter(|(past, _)| self.positions.get() > *past)
    }

    fn frequencies(&self) -> &RopeFrequencies {
        self.long().map_or(&self.short, |(_, long)| long)
    }

    fn table(&self) -> Result<&Tensor> {
        self.table.get().ok_or_else(|| Error::input("RoPE has no table until the engine has loaded"))
    }
}

impl Rope {
    pub(crate) fn new(context: &Context, config: &RopeConfig, path: RopePath) -> Result<Self> {
        Ok(Self(Rc::new(Shared {
            context: context.clone(),
            head_dim: config.head_dim,
            short: config.frequencies()?,
            long: config.long_frequencies()?,
            positions: Cell::new(0),
            path: if config.is_partial() { RopePath::Cache } else { path },
            table: OnceCell::new(),
        })))
    }

    /// Whether only the start of each head turns.
    fn is_partial(&self) -> bool {
        self.0.short.head_dim() < self.0.head_dim
    }

    /// The length that every prompt must pass, when the engine's work has made `longrope` take its long frequencies.
    pub(crate) fn prompts_past(&self) -> Option<usize> {
        self.0.long().map(|(past, _)| *past)
    }

    /// Interns a place that rotates a tensor.
    pub fn site(&self, site: &str) -> Result<Rotary> {
        let site = match self.0.path {
            _ if self.is_partial() => RotarySite::Partial(self.0.context.site(site)?),
            RopePath::Cache => RotarySite::Cache(self.0.context.site(site)?),
            RopePath::Direct => RotarySite::Direct(self.0.context.site(site)?),
        };
        Ok(Rotary { rope: self.clone(), site })
    }

    pub(crate) fn build_table(&self, positions: usize) -> Result<()> {
        self.0.positions.set(positions);
        if self.0.path == RopePath::Cache {
            let site = self.0.context.site::<RopeCosSinCache>("rope")?;
            let table = site.call(RopeCosSinCacheArgs::new(self.0.frequencies(), positions))?;
            self.0.table.get_or_init(|| table);
        }
        Ok(())
    }
}

/// One call of a [`Rope`].
pub struct Rotary {
    rope: Rope,
    site: RotarySite,
}

enum RotarySite {
    Cache(Site<RopeFromCache>),
    Direct(Site<RopeNeox>),
    Partial(Site<RopePartial>),
}

impl Rotary {
    /// Turns each head of `x` by its row's position.
    pub fn forward(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let rope = &*self.rope.0;
        match &self.site {
            RotarySite::Direct(site) => site.call(RopeNeoxArgs::new(x, rope.frequencies(), step)),
            RotarySite::Cache(site) => site.call(RopeFromCacheArgs::new(x, rope.table()?, step)),
            RotarySite::Partial(site) => site.call(RopePartialArgs::new(x, rope.head_dim, rope.table()?, step)),
        }
    }

    /// Its site, if it turns whole heads, as the fused op does.
    pub(crate) fn whole_heads(&self) -> Option<&dyn Part> {
        match &self.site {
            RotarySite::Direct(site) => Some(site),
            RotarySite::Cache(site) => Some(site),
            RotarySite::Partial(_) => None,
        }
    }

    pub(crate) fn angles(&self) -> Result<Angles<'_>> {
        match self.site {
            RotarySite::Direct(_) => Ok(Angles::Direct(self.rope.0.frequencies())),
            RotarySite::Cache(_) | RotarySite::Partial(_) => self.rope.0.table().map(Angles::Table),
        }
    }
}
