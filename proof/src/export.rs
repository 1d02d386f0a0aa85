//! A failing call as two files, which need no checkpoint: `call.json` and `call.safetensors`.

use std::io::Read;
use std::path::Path;
use std::{fmt, fs};

use opsel_ops::registry::{self, OpEntry};
use opsel_ops::unstable::{Archive, Array};
use opsel_ops::{Bytes, Result};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::file::{error_in, open_regular, read_versioned, unwritable, write_whole};

const VERSION: u64 = 1;
const DESCRIPTION: &str = "call.json";
const TENSORS: &str = "call.safetensors";

/// A call that failed, and where.
#[derive(Clone)]
pub(crate) struct WrongCall {
    pub(crate) op: &'static str,
    pub(crate) device: &'static str,
    pub(crate) provider: &'static str,
    /// Its case or site.
    pub(crate) place: String,
    pub(crate) reason: String,
    pub(crate) call: Archive,
}

impl WrongCall {
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let Self { op, device, provider, place, reason, call } = self;
        fs::create_dir_all(folder).map_err(|error| unwritable(folder, error))?;
        let mut views = Vec::new();
        for (name, Array { dtype, shape, bytes }) in &call.arrays {
            let dtype = serde_json::from_value(json!(dtype)).map_err(|error| error_in(folder, error))?;
            views.push((name, TensorView::new(dtype, shape.clone(), bytes).map_err(|error| error_in(folder, error))?));
        }
        let tensors = safetensors::serialize(views, None).map_err(|error| error_in(folder, error))?;
        write_whole(&folder.join(TENSORS), &tensors[..])?;
        let description = json!({
            "version": VERSION, "op": op, "device": device, "provider": provider, "place": place,
            "reason": reason, "arguments": call.values,
        });
        write_whole(&folder.join(DESCRIPTION), format!("{description:#}\n").as_bytes())
    }
}

impl fmt::Debug for WrongCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.op, self.place)
    }
}

pub(crate) fn read(folder: &Path) -> Result<(&'static OpEntry, Archive)> {
    #[derive(Deserialize)]
    struct Description {
        op: String,
        arguments: Map<String, Value>,
    }
    let Description { op, arguments } = read_versioned(&folder.join(DESCRIPTION), VERSION)?;
    let (path, mut file) = (folder.join(TENSORS), Vec::new());
    open_regular(&path)?.read_to_end(&mut file).map_err(|error| error_in(&path, error))?;
    let tensors = SafeTensors::deserialize(&file).map_err(|error| error_in(&path, error))?;
    let arrays = tensors.iter().map(|(name, view)| {
        let (dtype, shape, bytes) = (view.dtype().to_string(), view.shape().to_vec(), Bytes::new(view.data().to_vec()));
        (name.to_owned(), Array { dtype, shape, bytes })
    });
    Ok((registry::op(&op)?, Archive { arrays: arrays.collect(), values: arguments }))
}
