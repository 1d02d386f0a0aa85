//! One call as plain named data, which can leave the process and run again.

mod arguments;
mod bounds;

use std::any::Any;
use std::cell::OnceCell;
use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use self::arguments::Argument;
pub(super) use self::bounds::Bounds;
use super::{Case, Expected, ShadowKv, Trial};
use crate::observer::AnyCall;
use crate::registry::OpEntry;
use crate::{Bytes, Context, DType, Error, HostTensor, KvBlock, KvCache, Op, Result, Shape, StateCache, Tensor};

/// Lets `--export` write an op's arguments, and `conform --from` read them. Inside the `impl` of [`Op`] or
/// [`FusedOp`](crate::fused::FusedOp), name every field: `exportable!(AddArgs { a, b });`
///
/// Fields that an op gains later, for its features, go after a semicolon. A call that was exported without one of them
/// gets its type's default.
#[macro_export]
macro_rules! exportable {
    ($args:ident { $($field:ident),+ $(,)? $(; $($later:ident),+ $(,)?)? }) => {
        fn save(args: &Self::Args<'_>, to: &mut $crate::unstable::Saver<'_>) -> $crate::Result<()> {
            $($crate::conformance::Argument::save(&args.$field, stringify!($field), to)?;)+
            $($($crate::conformance::Argument::save(&args.$later, stringify!($later), to)?;)+)?
            Ok(())
        }

        fn restore(from: &mut $crate::unstable::Restorer<'_, '_, '_>) -> $crate::Result<()> {
            let args = $args {
                $($field: $crate::conformance::Argument::load(stringify!($field), from)?,)+
                $($($later: from.load_or_default(stringify!($later))?,)+)?
            };
            from.trial.check::<Self>(args)
        }
    };
}

/// Little-endian, row-major elements of a type that has its safetensors name.
#[derive(Clone)]
pub struct Array {
    /// Such as `F32`.
    pub dtype: String,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its elements.
    pub bytes: Bytes,
}

/// A call's arguments under their fields' names, and its results under `expected.` and `found.`.
#[derive(Clone, Default)]
pub struct Archive {
    /// The tensors.
    pub arrays: BTreeMap<String, Array>,
    /// The numbers, flags and formats.
    pub values: Map<String, Value>,
}

impl Archive {
    /// The call that `shadow` saw last. It has no `outputs` if the provider gave none.
    pub(crate) fn of(
        context: &Context,
        call: &dyn AnyCall,
        expected: &Expected,
        outputs: Option<&[&Tensor]>,
        shadow: &ShadowKv,
    ) -> Result<Self> {
        let mut saver = Saver { context, shadow, archive: Self::default() };
        call.save(&mut saver)?;
        let mut archive = saver.archive;
        for (index, tensor) in expected.outputs.iter().enumerate() {
            archive.put(format!("expected.{index}"), tensor);
        }
        for (index, tensor) in outputs.unwrap_or_default().iter().enumerate() {
            archive.put(format!("found.{index}"), &context.download_uncounted(tensor)?);
        }
        for cache in shadow.written() {
            archive.put_cache("expected.cache", cache, |block| Ok(shadow.read(cache, block)))?;
            if outputs.is_some() {
                archive.put_cache("found.cache", cache, |block| context.read_kv_uncounted(cache, block))?;
            }
        }
        for cache in shadow.state.written() {
            let unknown = vec![f32::NAN; cache.layout().shape.elements()];
            let expected = |slot| Ok(shadow.state.get(cache, slot).unwrap_or(&unknown).clone());
            archive.put_state("expected.state", cache, expected)?;
            if outputs.is_some() {
                archive.put_state("found.state", cache, |slot| context.read_state_uncounted(cache, slot))?;
            }
        }
        Ok(archive)
    }

    fn put(&mut self, name: String, tensor: &HostTensor) {
        let (dtype, shape) =
            (tensor.dtype().to_string().to_uppercase(), vec![tensor.shape().rows(), tensor.shape().cols()]);
        self.arrays.insert(name, Array { dtype, shape, bytes: tensor.bytes().clone() });
    }

    fn put_cache(&mut self, name: &str, cache: &KvCache, read: impl Fn(usize) -> Result<KvBlock>) -> Result<()> {
        let layout = cache.layout();
        let (keys, values): (Vec<_>, Vec<_>) =
            (0..layout.blocks).map(|block| read(block).map(|it| (it.keys, it.values))).collect::<Result<_>>()?;
        for (part, blocks) in [("keys", keys), ("values", values)] {
            let shape = vec![layout.blocks, layout.block_size, layout.kv_heads, layout.head_dim];
            self.arrays.insert(
                format!("{name}.{part}"),
                Array { dtype: "F32".into(), shape, bytes: Bytes::new(blocks.concat()) },
            );
        }
        Ok(())
    }

    fn put_state(&mut self, name: &str, cache: &StateCache, read: impl Fn(u32) -> Result<Vec<f32>>) -> Result<()> {
        let layout = cache.layout();
        let bytes = Bytes::new((0..layout.slots as u32).map(read).collect::<Result<Vec<_>>>()?.concat());
        let shape = vec![layout.slots, layout.shape.rows(), layout.shape.cols()];
        self.arrays.insert(name.to_owned(), Array { dtype: "F32".into(), shape, bytes });
        Ok(())
    }

    fn set(&mut self, name: &str, value: impl Serialize) -> Result<()> {
        self.values.insert(name.to_owned(), serde_json::to_value(value).map_err(|error| malformed(name, error))?);
        Ok(())
    }

    fn array(&self, name: &str) -> Result<&Array> {
        self.arrays.get(name).ok_or_else(|| malformed(name, "no such tensor"))
    }

    /// The array of this name, with all its dimensions but the first as one.
    fn tensor(&self, name: &str) -> Result<HostTensor> {
        let Array { dtype, shape, bytes } = self.array(name)?;
        let known = [DType::F32, DType::F16, DType::BF16, DType::U32].into_iter();
        let dtype = known
            .into_iter()
            .find(|it| it.to_string().eq_ignore_ascii_case(dtype))
            .ok_or_else(|| malformed(name, format!("the type {dtype}")))?;
        let (rows, rest) = shape.split_first().ok_or_else(|| malformed(name, "no dimensions"))?;
        HostTensor::new(Shape::new(*rows, rest.iter().copied().fold(1, usize::saturating_mul)), dtype, bytes.clone())
    }

    fn value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let value = self.values.get(name).ok_or_else(|| malformed(name, "no such value"))?;
        T::deserialize(value).map_err(|error| malformed(name, error))
    }
}

fn malformed(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("the exported argument `{name}`: {cause}"))
}

/// Where [`exportable!`](crate::exportable) stores arguments.
pub struct Saver<'a> {
    context: &'a Context,
    shadow: &'a ShadowKv,
    archive: Archive,
}

/// Where [`exportable!`](crate::exportable) finds them again.
pub struct Restorer<'a, 'r, 't> {
    /// The case that checks the call.
    pub trial: &'r mut Trial<'t>,
    archive: &'a Archive,
    kept: &'a Kept,
}

/// Owns what restored arguments borrow.
#[derive(Default)]
struct Kept(OnceCell<Box<(Box<dyn Any>, Kept)>>);

impl<'a> Restorer<'a, '_, '_> {
    /// The argument of this name, or its default if the call was exported before its op had that argument.
    pub fn load_or_default<T: Argument<'a> + Default>(&mut self, name: &str) -> Result<T> {
        let mut stored = self.archive.values.keys().chain(self.archive.arrays.keys());
        if stored.any(|key| key.split('.').next() == Some(name)) { T::load(name, self) } else { Ok(T::default()) }
    }

    fn keep<T: 'static>(&mut self, value: T) -> Result<&'a T> {
        let (value, rest) = &**self.kept.0.get_or_init(|| Box::new((Box::new(value), Kept::default())));
        self.kept = rest;
        crate::erased::typed(&**value)
    }
}

/// The case that makes an exported call of `op` again.
pub fn exported_case(op: &OpEntry, id: &str, archive: Archive) -> Case {
    let restore = op.restore;
    Case::new(id, move |trial| restore(&archive, trial))
}

/// Checks the call in `archive`.
pub(crate) fn restore<O: Op>(archive: &Archive, trial: &mut Trial<'_>) -> Result<()> {
    trial.bounds = Some(Bounds::of::<O>(archive)?);
    O::restore(&mut Restorer { trial, archive, kept: &Kept::default() })
}

pub(crate) fn not_exportable(op: &str) -> Error {
    Error::input(format!("{op} does not say how to store its arguments: see `exportable!`"))
}
