//! Rotary position embedding, by either of its two paths.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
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
    short: Turning,
    /// With `longrope`: a length, and the turning of every sequence that is longer.
    long: Option<(usize, Turning)>,
    /// Whether the sequences of the pass under way are such.
    is_long: Cell<bool>,
    path: RopePath,
}

struct Turning {
    frequencies: RopeFrequencies,
    table: OnceCell<Tensor>,
}

impl Shared {
    fn turning(&self) -> &Turning {
        self.long.as_ref().filter(|_| self.is_long.get()).map_or(&self.short, |(_, long)| long)
    }

    fn frequencies(&self) -> &RopeFrequencies {
        &self.turning().frequencies
    }

    fn table(&self) -> Result<&Tensor> {
        self.turning().table.get().ok_or_else(|| Error::input("RoPE has no table until the engine has loaded"))
    }
}

impl Rope {
    pub(crate) fn new(context: &Context, config: &RopeConfig, path: RopePath) -> Result<Self> {
        let (short, turning) = (config.frequencies()?, |frequencies| Turning { frequencies, table: OnceCell::new() });
        let long = config.long_frequencies()?.filter(|(_, long)| *long != short);
        Ok(Self(Rc::new(Shared {
            context: context.clone(),
            head_dim: config.head_dim,
            short: turning(short),
            long: long.map(|(past, long)| (past, turning(long))),
            is_long: Cell::new(false),
            path: if config.is_partial() { RopePath::Cache } else { path },
        })))
    }

    /// Whether only the start of each head turns.
    fn is_partial(&self) -> bool {
        self.0.short.frequencies.head_dim() < self.0.head_dim
    }

    /// The lengths past which one of `ropes` turns a whole sequence by other frequencies, in order.
    pub(crate) fn switches(ropes: &[Self]) -> Vec<usize> {
        BTreeSet::from_iter(ropes.iter().filter_map(|rope| Some(rope.0.long.as_ref()?.0))).into_iter().collect()
    }

    /// Has the next pass turn as sequences do that are longer than `switch`, and not longer than the next one.
    pub(crate) fn turn_as_past(&self, switch: usize) {
        self.0.is_long.set(self.0.long.as_ref().is_some_and(|(past, _)| *past <= switch));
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

    /// Whether sequences of up to `positions` tokens take one table more than [`RopeConfig::op_counts`] declares.
    pub(crate) fn has_second_table(&self, positions: usize) -> bool {
        self.0.path == RopePath::Cache && self.0.long.as_ref().is_some_and(|(past, _)| positions > *past)
    }

    pub(crate) fn build_tables(&self, positions: usize) -> Result<()> {
        let build = |Turning { frequencies, table }: &Turning, positions| {
            let built = self
                .0
                .context
                .site::<RopeCosSinCache>("rope")?
                .call(RopeCosSinCacheArgs::new(frequencies, positions))?;
            table.get_or_init(|| built);
            Ok(())
        };
        match &self.0.long {
            _ if self.0.path == RopePath::Direct => Ok(()),
            Some((past, long)) if positions > *past => {
                build(&self.0.short, *past).and_then(|()| build(long, positions))
            }
            _ => build(&self.0.short, positions),
        }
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
