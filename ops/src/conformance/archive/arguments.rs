//! How each type of argument is stored.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Array, Restorer, Saver, malformed};
use crate::extended::GeluForm;
use crate::fused::Angles;
use crate::{
    AffineWeight, BlockTable, Bytes, DType, GgmlType, GgmlWeight, HostTensor, HostWeight, KvBlock, KvCache, Result,
    RopeFrequencies, Sequence, Shape, StateCache, StateSlots, Step, Tensor, Weight, WeightRole,
};

/// A field of an op's arguments that [`exportable!`](crate::exportable) can store: a tensor, weight, cache, state, step,
/// frequencies, number or flag, a list of ids or weights, or an `Option` or pair of those.
pub trait Argument<'a>: Sized {
    #[doc(hidden)]
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()>;
    #[doc(hidden)]
    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self>;
}

macro_rules! plain {
    ($($plain:ty),+) => {$(
        impl Argument<'_> for $plain {
            fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
                to.archive.set(name, self)
            }

            fn load(name: &str, from: &mut Restorer<'_, '_, '_>) -> Result<Self> {
                from.archive.value(name)
            }
        }
    )+};
}

plain!(bool, u32, usize, f32, GeluForm);

impl<'a, T: Argument<'a>> Argument<'a> for Option<T> {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        match self {
            Some(value) => value.save(name, to),
            None => to.archive.set(name, ()),
        }
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        from.archive.value::<()>(name).is_err().then(|| T::load(name, from)).transpose()
    }
}

impl<'a, T: Argument<'a>> Argument<'a> for (T, T) {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        self.0.save(&format!("{name}.0"), to)?;
        self.1.save(&format!("{name}.1"), to)
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        Ok((T::load(&format!("{name}.0"), from)?, T::load(&format!("{name}.1"), from)?))
    }
}

impl<'a> Argument<'a> for &'a [u32] {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        to.archive.set(name, self)
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        Ok(from.keep::<Vec<u32>>(from.archive.value(name)?)?)
    }
}

impl<'a> Argument<'a> for &'a Tensor {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let values =
            self.as_staged().map_or_else(|| to.context.download_uncounted(self), |it| Ok(it.values.clone()))?;
        to.archive.put(name.to_owned(), &values);
        Ok(())
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let tensor = from.trial.stage(&from.archive.tensor(name)?)?;
        from.keep(tensor)
    }
}

#[derive(Serialize, Deserialize)]
struct StoredWeight {
    role: WeightRole,
    #[serde(flatten)]
    format: Format,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename_all = "snake_case")]
enum Format {
    Dense,
    Affine { bits: usize, group_size: usize },
    Ggml { block_type: String, rows: usize, cols: usize },
}

impl<'a> Argument<'a> for &'a Weight {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let format = match self.host() {
            HostWeight::Dense(tensor) => {
                to.archive.put(name.to_owned(), tensor);
                Format::Dense
            }
            HostWeight::Affine(packed) => {
                let parts = [("codes", packed.codes()), ("scales", packed.scales()), ("biases", packed.biases())];
                parts.into_iter().for_each(|(part, tensor)| to.archive.put(format!("{name}.{part}"), tensor));
                Format::Affine { bits: packed.bits(), group_size: packed.group_size() }
            }
            HostWeight::Ggml(blocks) => {
                let (rows, cols) = (self.shape.rows(), self.shape.cols());
                let bytes: Vec<u8> = (0..rows).flat_map(|row| blocks.blocks(row).into_owned()).collect();
                let array =
                    Array { dtype: "U8".into(), shape: vec![rows, bytes.len() / rows], bytes: Bytes::new(bytes) };
                to.archive.arrays.insert(name.to_owned(), array);
                Format::Ggml { block_type: blocks.kind().to_string(), rows, cols }
            }
        };
        to.archive.set(name, StoredWeight { role: self.role, format })
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let weight = weight(name, from)?;
        from.keep(weight)
    }
}

fn weight(name: &str, from: &mut Restorer<'_, '_, '_>) -> Result<Weight> {
    let (archive, StoredWeight { role, format }) = (from.archive, from.archive.value(name)?);
    let part = |part: &str| archive.tensor(&format!("{name}.{part}"));
    let host = match format {
        Format::Dense => HostWeight::Dense(archive.tensor(name)?),
        Format::Affine { bits, group_size } => {
            HostWeight::Affine(AffineWeight::new(part("codes")?, part("scales")?, part("biases")?, bits, group_size)?)
        }
        Format::Ggml { block_type, rows, cols } => {
            let kind = GgmlType::ALL.iter().find(|kind| kind.to_string() == block_type);
            let kind = kind.ok_or_else(|| malformed(name, format!("the block type {block_type}")))?;
            HostWeight::Ggml(GgmlWeight::new(*kind, Shape::new(rows, cols), archive.array(name)?.bytes.clone())?)
        }
    };
    from.trial.weight_of(host, role)
}

impl<'a> Argument<'a> for &'a [Weight] {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        self.iter().collect::<Vec<_>>().as_slice().save(name, to)
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let weights = (0..from.archive.value(name)?).map(|index: usize| weight(&format!("{name}.{index}"), from));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        Ok(from.keep(weights)?)
    }
}

impl<'a> Argument<'a> for &'a [&'a Weight] {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        to.archive.set(name, self.len())?;
        self.iter().enumerate().try_for_each(|(index, weight)| weight.save(&format!("{name}.{index}"), to))
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        // What is kept cannot itself borrow, so these few pointers are never freed.
        Ok(<&[Weight]>::load(name, from)?.iter().collect::<Vec<_>>().leak())
    }
}

#[derive(Serialize, Deserialize)]
struct StoredCache {
    group: usize,
    is_f32: bool,
}

/// As it was before the call. A slot that no reference has written is stored as 0.
impl<'a> Argument<'a> for &'a KvCache {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let known =
            |values: Vec<f32>| values.into_iter().map(|value| if value.is_nan() { 0.0 } else { value }).collect();
        to.archive.put_cache(name, self, |block| {
            let KvBlock { keys, values } = to.shadow.before_the_call(self, block);
            Ok(KvBlock::new(known(keys), known(values)))
        })?;
        to.archive.set(name, StoredCache { group: self.group(), is_f32: self.layout().dtype == DType::F32 })
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let (context, StoredCache { group, is_f32 }) = (from.trial.context, from.archive.value(name)?);
        let [keys, values] = ["keys", "values"].map(|part| format!("{name}.{part}"));
        let (shape, own_size) = (&from.archive.array(&keys)?.shape, context.kv_block_size());
        let [blocks, block_size, kv_heads, head_dim] = shape[..] else {
            return Err(malformed(name, "not 4 dimensions"));
        };
        if block_size != own_size || *shape != from.archive.array(&values)?.shape {
            return Err(malformed(
                name,
                format!("expected keys and values alike, in this device's blocks of {own_size}"),
            ));
        }
        let (keys, values) = (from.archive.tensor(&keys)?, from.archive.tensor(&values)?);
        let dtype = if is_f32 { context.widest_kv_dtype() } else { context.kv_dtype() };
        [&keys, &values].into_iter().try_for_each(|stored| require_finite(name, stored, dtype))?;
        let (cache, len) = (context.kv_cache(dtype, blocks, kv_heads, head_dim, group)?, keys.shape().cols());
        for (block, (keys, values)) in keys.floats().chunks(len).zip(values.floats().chunks(len)).enumerate() {
            from.trial.fill_block(&cache, block, KvBlock::new(keys.to_vec(), values.to_vec()))?;
        }
        from.keep(cache)
    }
}

/// As it was before the call. A slot that no reference has written is stored as 0.
impl<'a> Argument<'a> for &'a StateCache {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let unknown = vec![0.0; self.layout().shape.elements()];
        to.archive
            .put_state(name, self, |slot| Ok(to.shadow.state.before_the_call(self, slot).unwrap_or(&unknown).clone()))
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let [slots, rows, cols] = from.archive.array(name)?.shape[..] else {
            return Err(malformed(name, "not 3 dimensions"));
        };
        let stored = from.archive.tensor(name)?;
        require_finite(name, &stored, DType::F32)?;
        let cache = from.trial.context.state_cache(slots, Shape::new(rows, cols))?;
        for (slot, values) in (0..).zip(stored.floats().chunks(rows * cols)) {
            from.trial.fill_slot(&cache, slot, values.to_vec())?;
        }
        from.keep(cache)
    }
}

fn require_finite(name: &str, stored: &HostTensor, dtype: DType) -> Result<()> {
    match stored.floats().iter().find(|&&value| !dtype.round(value).is_finite()) {
        Some(value) => Err(malformed(name, format!("it holds {value}, which is not finite in this device's {dtype}"))),
        None => Ok(()),
    }
}

#[derive(Serialize, Deserialize)]
struct StoredStep {
    block_size: usize,
    sequences: Vec<StoredSequence>,
}

#[derive(Serialize, Deserialize)]
struct StoredSequence {
    rows: usize,
    first_position: usize,
    logit_rows: usize,
    /// For each KV group, the logical index of its first block, and its blocks.
    block_tables: Vec<(usize, Vec<u32>)>,
    /// The state slots that it starts from and ends in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    state: Option<(Option<u32>, u32)>,
}

impl<'a> Argument<'a> for &'a Step {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let groups = 0..self.kv_groups();
        let slots = groups.clone().map(|group| (format!("slot_mapping.{group}"), self.slot_mapping(group)));
        for (part, ids) in
            [("tokens".to_owned(), self.tokens()), ("positions".to_owned(), self.positions())].into_iter().chain(slots)
        {
            to.archive.put(format!("{name}.{part}"), &HostTensor::from_u32(Shape::new(1, ids.len()), ids.to_vec())?);
        }
        let stored = |sequence: &Sequence| StoredSequence {
            rows: sequence.rows().len(),
            first_position: sequence.positions().start,
            logit_rows: sequence.logits(),
            state: self.max_state_slot().map(|_| (sequence.state().from, sequence.state().to)),
            block_tables: groups
                .clone()
                .map(|group| sequence.block_table(group))
                .map(|it| (it.first(), it.blocks().to_vec()))
                .collect(),
        };
        to.archive.set(
            name,
            StoredStep { block_size: self.block_size(), sequences: self.sequences().iter().map(stored).collect() },
        )
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let StoredStep { block_size, sequences } = from.archive.value(name)?;
        // A reference copies each block of a table, so one block named over and over could fill the memory.
        let repeats = |(_, blocks): &(usize, Vec<u32>)| BTreeSet::from_iter(blocks).len() < blocks.len();
        if sequences.iter().flat_map(|sequence| &sequence.block_tables).any(repeats) {
            return Err(malformed(name, "a block table names one block twice"));
        }
        let mut tokens = from.archive.tensor(&format!("{name}.tokens"))?.ids()?.into_iter();
        let sequence = |stored: StoredSequence| {
            let tables =
                stored.block_tables.into_iter().map(|(first, blocks)| BlockTable::new(first, blocks)).collect();
            let sequence = Sequence::new(tokens.by_ref().take(stored.rows).collect(), stored.first_position)
                .with_block_tables(tables)
                .with_last_logits(stored.logit_rows);
            stored.state.into_iter().fold(sequence, |sequence, (from, to)| sequence.with_state(StateSlots { from, to }))
        };
        from.keep(Step::new(sequences.into_iter().map(sequence).collect(), block_size)?)
    }
}

impl<'a> Argument<'a> for &'a RopeFrequencies {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        let inverse = self.inverse_frequencies();
        to.archive.put(name.to_owned(), &HostTensor::from_f32(Shape::new(1, inverse.len()), inverse.to_vec())?);
        to.archive.set(&format!("{name}.attention_factor"), self.attention_factor())
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        let factor = from.archive.value(&format!("{name}.attention_factor"))?;
        from.keep(RopeFrequencies::new(from.archive.tensor(name)?.floats().into_owned(), factor)?)
    }
}

impl<'a> Argument<'a> for Angles<'a> {
    fn save(&self, name: &str, to: &mut Saver<'_>) -> Result<()> {
        match self {
            Self::Table(table) => table.save(&format!("{name}.table"), to),
            Self::Direct(frequencies) => frequencies.save(&format!("{name}.frequencies"), to),
        }
    }

    fn load(name: &str, from: &mut Restorer<'a, '_, '_>) -> Result<Self> {
        match from.archive.array(&format!("{name}.table")) {
            Ok(_) => Argument::load(&format!("{name}.table"), from).map(Self::Table),
            Err(_) => Argument::load(&format!("{name}.frequencies"), from).map(Self::Direct),
        }
    }
}
