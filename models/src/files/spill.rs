//! Rearranged tensors, kept in temporary files so that they can leave memory as a checkpoint's own pages do.

use std::io::{self, Write};
use std::sync::Once;

use opsel_ops::Bytes;

use super::Mapping;

/// Less than this is not worth a mapping.
const SMALLEST_DERIVED: usize = 16 << 10;

/// The file has no name, so nothing else can rewrite it, and it is gone with its mapping.
pub(crate) fn spill(bytes: &[u8]) -> io::Result<Bytes> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Mapping::new(&file).map(Bytes::new)
}

/// The `len` bytes that `make` returns, which is called only if they are read. They stay in memory if no file can
/// hold them.
pub(crate) fn derived(len: usize, make: impl FnOnce() -> Vec<u8> + Send + 'static) -> Bytes {
    static WARNED: Once = Once::new();
    Bytes::lazy(len, move || {
        let bytes = make();
        if len < SMALLEST_DERIVED {
            return Bytes::new(bytes);
        }
        spill(&bytes).unwrap_or_else(|error| {
            WARNED.call_once(|| {
                let folder = std::env::temp_dir();
                let folder = folder.display();
                tracing::warn!("converted weights stay in memory: {folder}: {error}; TMPDIR sets that folder");
            });
            Bytes::new(bytes)
        })
    })
}
