//! A failing call as two files, which need no checkpoint: `call.json` and `call.safetensors`.

use std::fs;
use std::io::Read;
use std::path::Path;

use opsel_ops::registry::{self, OpEntry};
use opsel_ops::unstable::{Archive, Array};
use opsel_ops::{Bytes, Context, Result};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::file::{error_in, open_regular, read_versioned, unwritable, write_whole};

const VERSION: u64 = 1;
const DESCRIPTION: &str = "call.json";
const TENSORS: &str = "call.safetensors";

/// `place` is the call's case or site.
pub(crate) fn write(
    folder: &Path,
    context: &Context,
    [op, provider, place, reason]: [&str; 4],
    call: &Archive,
) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| unwritable(folder, error))?;
    let mut views = Vec::new();
    for (name, Array { dtype, shape, bytes }) in &call.arrays {
        let dtype = serde_json::from_value(json!(dtype)).map_err(|error| error_in(folder, error))?;
        views.push((name, TensorView::new(dtype, shape.clone(), bytes).map_err(|error| error_in(folder, error))?));
    }
    let tensors = safetensors::serialize(views, None).map_err(|error| error_in(folder, error))?;
    write_whole(&folder.join(TENSORS), &tensors[..])?;
    let description = json!({
        "version": VERSION, "op": op, "device": context.device_name(), "provider": provider, "place": place,
        "reason": reason, "arguments": call.values,
    });
    write_whole(&folder.join(DESCRIPTION), format!("{description:#}\n").as_bytes())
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
