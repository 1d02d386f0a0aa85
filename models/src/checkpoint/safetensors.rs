//! The headers of safetensors files, checked against the files.

use std::collections::BTreeMap;
use std::fmt;

use opsel_ops::{Bytes, Error, Result};
use safetensors::tensor::TensorInfo;
use serde::de::{Deserialize, Deserializer, Error as _, IgnoredAny, MapAccess, Visitor};

use super::shards::Shards;
use super::tensors::{Element, StoredTensor, Tensors};
use crate::files::{Config, Files, MAX_JSON_BYTES};

pub(super) fn open(files: &Files, config: &Config) -> Result<Tensors> {
    let shards = Shards::find(files, &files.names()?, Some(config))?;
    shards.warn_of_other_set(files);
    let index = &shards.named_by;
    let (mut tensors, mut strays) = (BTreeMap::new(), BTreeMap::new());
    for file in &shards.files {
        let label = files.label(file);
        if !files.contains(file) {
            return Err(Error::input(format!("{label}: this shard is missing, though {index} names it")));
        }
        for (name, tensor) in parse(&label, &files.map(file)?)? {
            let is_home = shards.index.get(&name).is_none_or(|home| home == file);
            let found = if is_home { &mut tensors } else { &mut strays };
            if found.insert(name.clone(), tensor).is_some() && is_home {
                return Err(Error::input(format!("{label}: tensor {name} is stored twice")));
            }
        }
    }
    // The index may be that of another build with as many shards, so it only settles which of two copies counts.
    strays.append(&mut tensors);
    let tensors = strays;
    // `torch.compile` wraps a module, and the wrapper's attribute ends up in the saved names.
    Tensors::new(&files.origin(), tensors, |name| name.contains("_orig_mod.").then(|| name.replace("_orig_mod.", "")))
}

/// Splits one safetensors file into its tensors. The library's own reader is not used because its errors name neither
/// the tensor nor the sizes.
fn parse(label: &str, file: &Bytes) -> Result<Vec<(String, StoredTensor)>> {
    let invalid = |problem: String| Error::input(format!("{label}: {problem}"));
    let Some((length, rest)) = file.split_first_chunk::<8>() else {
        return Err(invalid(format!("the file is cut off: {} bytes cannot hold a safetensors header", file.len())));
    };
    let length = u64::from_le_bytes(*length);
    if length > MAX_JSON_BYTES {
        return Err(invalid(format!(
            "the header claims {length} bytes, over the limit of 100 MB; is this a safetensors file?"
        )));
    }
    let Some((header, data)) = rest.split_at_checked(length as usize) else {
        return Err(invalid(format!(
            "the file is cut off: its header takes {length} bytes, but only {} follow",
            rest.len()
        )));
    };
    let Header(mut entries) = serde_json::from_slice(header)
        .map_err(|error| invalid(format!("the safetensors header is not valid: {error}")).with_source(error))?;
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let data_start = 8 + header.len();
    let mut previous_end = 0;
    let split = |(name, TensorInfo { dtype, shape, data_offsets: (start, end) })| {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &dim| bits.checked_mul(dim));
        if bits.is_none() || end.checked_sub(start).and_then(|bytes| bytes.checked_mul(8)) != bits {
            return Err(invalid(format!(
                "tensor {name}: bytes {start}..{end} do not fit its shape {shape:?} of {dtype}"
            )));
        }
        let Ok(bytes) = file.slice(data_start.saturating_add(start)..data_start.saturating_add(end)) else {
            return Err(invalid(format!(
                "the file is cut off: tensor {name} ends at data byte {end} of {}",
                data.len()
            )));
        };
        if start < previous_end {
            return Err(invalid(format!("tensor {name} overlaps the tensor before it")));
        }
        previous_end = end;
        Ok((name, StoredTensor { element: Element::Plain(dtype), shape, bytes, interleaved_heads: None }))
    };
    entries.into_iter().map(split).collect()
}

/// A header's entries, without the free-form `__metadata__`.
struct Header(Vec<(String, TensorInfo)>);

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Header(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                let info = map.next_value().map_err(|error| A::Error::custom(format!("tensor {name}: {error}")))?;
                self.0.push((name, info));
            }
        }
        Ok(self)
    }
}
