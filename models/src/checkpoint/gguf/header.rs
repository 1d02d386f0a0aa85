//! The header of one GGUF file: its metadata, and where its tensors lie.
//!
//! Nothing is allocated for a count that the file states until the bytes that it counts have been seen.

use std::collections::BTreeMap;

use opsel_ops::{Bytes, GgmlType};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::architecture::MAX_LAYERS;
use crate::checkpoint::tensors::{Element, StoredTensor};
use crate::files::MAX_JSON_BYTES;

pub(super) const MAGIC: &[u8] = b"GGUF";
/// Of keys, and of tensors. The largest real models have a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// Over ten times the largest vocabulary.
const MAX_ITEMS: u64 = 1 << 22;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// What is wrong, without the file's name.
type Result<T> = std::result::Result<T, String>;

pub(super) struct Header {
    /// An array is here as an empty one, so that a getter which expects a number refuses it.
    pub scalars: Map<String, Value>,
    pub arrays: BTreeMap<String, Array>,
    pub tensors: Vec<(String, StoredTensor)>,
}

/// An array that stays in the file until it is asked for.
pub(super) struct Array {
    kind: u32,
    len: usize,
    bytes: Bytes,
}

impl Array {
    pub fn strings(&self) -> Result<Vec<&str>> {
        if self.kind != STRING {
            return Err("does not hold strings".to_owned());
        }
        let mut reader = Reader(&self.bytes);
        let text = |item| str::from_utf8(reader.string()?).map_err(|_| format!("is not UTF-8 at item {item}"));
        (0..self.len).map(text).collect()
    }

    pub fn numbers(&self) -> Result<Vec<f64>> {
        let mut reader = Reader(&self.bytes);
        let number = |item| reader.scalar(self.kind)?.as_f64().ok_or_else(|| format!("has no number at item {item}"));
        (0..self.len).map(number).collect()
    }

    /// The items of a short array, such as one with a setting for each layer.
    pub fn values(&self) -> Result<Vec<Value>> {
        if self.len > MAX_LAYERS {
            return Err(format!("has {} items; the limit is {MAX_LAYERS}", self.len));
        }
        let mut reader = Reader(&self.bytes);
        (0..self.len).map(|_| reader.scalar(self.kind)).collect()
    }
}

impl Header {
    pub fn parse(file: &Bytes) -> Result<Self> {
        let Some(body) = file.strip_prefix(MAGIC) else {
            return Err("not a GGUF file: it does not start with \"GGUF\"".to_owned());
        };
        let mut reader = Reader(&body[..body.len().min(MAX_JSON_BYTES as usize)]);
        let end = MAGIC.len() + reader.0.len();
        let position = |reader: &Reader| end - reader.0.len();
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                return Err("the file is big-endian; only little-endian GGUF is read".to_owned());
            }
            version => return Err(format!("the GGUF version is {version}; versions 2 and 3 are read")),
        }
        let (tensors, keys) = (reader.count("tensors", MAX_ENTRIES)?, reader.count("keys", MAX_ENTRIES)?);

        let (mut scalars, mut arrays) = (Map::new(), BTreeMap::new());
        for _ in 0..keys {
            let key = reader.name()?;
            let mut value = || match reader.u32()? {
                ARRAY => {
                    let (kind, len) = (reader.u32()?, reader.count("items", MAX_ITEMS)?);
                    let start = position(&reader);
                    (0..len).try_for_each(|_| reader.item(kind).map(drop))?;
                    let bytes = file.slice(start..position(&reader)).map_err(|error| error.to_string())?;
                    arrays.insert(key.clone(), Array { kind, len, bytes });
                    Ok(json!([]))
                }
                kind => reader.scalar(kind),
            };
            let value = value().map_err(|problem| format!("`{key}`: {problem}"))?;
            if scalars.insert(key.clone(), value).is_some() {
                return Err(format!("`{key}` is stored twice"));
            }
        }

        let entries = (0..tensors).map(|_| reader.entry()).collect::<Result<Vec<_>>>()?;
        let alignment = match scalars.get("general.alignment").map(Value::as_u64) {
            None => 32,
            Some(Some(bytes @ ..=0xffff_ffff)) if bytes.is_power_of_two() => bytes,
            Some(_) => return Err("`general.alignment` is not a power of two".to_owned()),
        };
        let data = (position(&reader) as u64).next_multiple_of(alignment);
        Ok(Self { scalars, arrays, tensors: locate(file, entries, data, alignment)? })
    }
}

/// Each tensor must start where the one before it ends. Nothing else tells a wrong type from a right one, and the bytes
/// would be read as other numbers.
fn locate(file: &Bytes, entries: Vec<Entry>, data: u64, alignment: u64) -> Result<Vec<(String, StoredTensor)>> {
    let (mut tensors, mut next) = (Vec::<(String, StoredTensor)>::new(), 0);
    let after = |tensors: &[(String, StoredTensor)]| match tensors.last() {
        Some((name, tensor)) => format!("tensor {name}, as {} {:?}, ends", tensor.element, tensor.shape),
        None => "the header ends".to_owned(),
    };
    for Entry { name, element, shape, offset, size } in entries {
        if offset != next {
            let (after, problem) = (after(&tensors), if offset < next { "an overlap" } else { "a gap" });
            return Err(format!("{after} at data byte {next}, but tensor {name} starts at {offset}: {problem}"));
        }
        let (start, end) = (data + offset, (data + offset).saturating_add(size));
        if end > file.len() as u64 {
            return Err(format!("the file is cut off: tensor {name} ends at byte {end} of {}", file.len()));
        }
        let bytes = file.slice(start as usize..end as usize).map_err(|error| error.to_string())?;
        tensors.push((name, StoredTensor { element, shape, bytes, interleaved_heads: None }));
        next += size.next_multiple_of(alignment);
    }
    match file.get((data + next) as usize..) {
        Some(rest) if rest.iter().any(|&byte| byte != 0) => {
            Err(format!("{} {} bytes before the file does: a gap", after(&tensors), rest.len()))
        }
        _ => Ok(tensors),
    }
}

/// What the header says of a tensor.
struct Entry {
    name: String,
    element: Element,
    /// Outermost first, which is the reverse of the file's order.
    shape: Vec<usize>,
    offset: u64,
    size: u64,
}

/// The bytes that are left.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(len).ok().and_then(|len| self.0.split_off(..len));
        taken.ok_or_else(|| match len {
            ..=MAX_JSON_BYTES => "the file is cut off in its header, or that is over the limit of 100 MB".to_owned(),
            _ => format!("the header claims a length of {len} bytes, over the limit of 100 MB"),
        })
    }

    fn u32(&mut self) -> Result<u32> {
        self.take(4).map(|bytes| unsigned(bytes) as u32)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take(8).map(unsigned)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<usize> {
        match self.u64()? {
            count if count > limit => Err(format!("the header claims {count} {what}; the limit is {limit}")),
            count => Ok(count as usize),
        }
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.take(len)
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes in a name", 0xffff)?;
        Ok(String::from_utf8_lossy(self.take(len as u64)?).escape_debug().to_string())
    }

    /// The bytes of a value of this type.
    fn item(&mut self, kind: u32) -> Result<&'a [u8]> {
        match kind {
            0 | 1 | 7 => self.take(1),
            2 | 3 => self.take(2),
            4..=6 => self.take(4),
            10..=12 => self.take(8),
            STRING => self.string(),
            ARRAY => Err("an array of arrays is not supported".to_owned()),
            other => Err(format!("{other} is not a type of GGUF value")),
        }
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        let bytes = self.item(kind)?;
        // JSON would make a NaN `null`, which reads as an absent key.
        let float = |value: f64| if value.is_finite() { json!(value) } else { json!(value.to_string()) };
        Ok(match kind {
            STRING => json!(String::from_utf8_lossy(bytes)),
            7 => json!(bytes != [0]),
            6 => float(f32::from_bits(unsigned(bytes) as u32).into()),
            12 => float(f64::from_bits(unsigned(bytes))),
            1 | 3 | 5 | 11 => {
                let spare = 64 - 8 * bytes.len();
                json!((unsigned(bytes) << spare).cast_signed() >> spare)
            }
            _ => json!(unsigned(bytes)),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.name()?;
        let mut rest = || {
            let rank @ 1..=4 = self.u32()? else { return Err("it does not have 1 to 4 dimensions".to_owned()) };
            let dims = (0..rank).map(|_| self.count("elements in a dimension", u32::MAX.into()));
            let mut shape = dims.collect::<Result<Vec<_>>>()?;
            if shape.contains(&0) {
                return Err("it is empty".to_owned());
            }
            let (element, offset) = (element(self.u32()?)?, self.u64()?);
            let (block_len, block_bytes) = match element {
                Element::Plain(dtype) => (1, dtype.bitsize() / 8),
                Element::Ggml(kind) => (kind.block_len(), kind.block_bytes()),
            };
            if !shape[0].is_multiple_of(block_len) {
                return Err(format!("its rows of {} are not whole {element} blocks of {block_len}", shape[0]));
            }
            let row = (shape[0] / block_len) as u64 * block_bytes as u64;
            let size = shape[1..].iter().fold(row, |size, &dim| size.saturating_mul(dim as u64));
            shape.reverse();
            Ok(Entry { name: name.clone(), element, shape, offset, size })
        };
        rest().map_err(|problem| format!("tensor {name}: {problem}"))
    }
}

/// Up to eight little-endian bytes.
fn unsigned(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// ggml's types in the order of their numbers. A dash is one that it has withdrawn.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 - - - MXFP4 \
    NVFP4 Q1_0 Q2_0 F8_E4M3";

/// Those of `llama-quantize` that use only supported types.
const MIXES: &str = "Q2_K, Q3_K_S, Q3_K_M, Q3_K_L, IQ4_NL, IQ4_XS, Q4_0, Q4_1, Q4_K_S, Q4_K_M, Q5_0, Q5_1, Q5_K_S, \
    Q5_K_M, Q6_K, Q8_0 and MXFP4_MOE";

fn element(number: u32) -> Result<Element> {
    let name = TYPES.split(' ').nth(number as usize).filter(|&name| name != "-");
    let name = name.map_or_else(|| format!("number {number}"), str::to_owned);
    let floats = [Dtype::F32, Dtype::F16, Dtype::BF16].map(Element::Plain);
    let mut known = floats.into_iter().chain(GgmlType::ALL.iter().copied().map(Element::Ggml));
    let supported = known.clone().map(|element| element.to_string());
    let names: Vec<_> = supported.filter(|name| TYPES.split(' ').any(|kind| kind == name)).collect();
    known.find(|element| element.to_string() == name).ok_or_else(|| {
        let names = names.join(", ");
        format!("its type is {name}, which is not supported; the supported types are {names}, and so the mixes {MIXES}")
    })
}
