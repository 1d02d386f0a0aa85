//! What the fuzz targets share. See docs/ci.md.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use opsel_models::Checkpoint;
use tempfile::TempDir;

/// More than any fixture's tensors take.
const DATA_BYTES: u64 = 1 << 20;

/// A path from the repository's root.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Adds an input to the corpus of `target`.
pub fn seed(target: &str, name: &str, input: &[u8]) {
    let corpus = in_repository("fuzz/corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    fs::write(corpus.join(name), input).unwrap();
}

/// Whether the corpus of `target` has an input whose name starts so.
pub fn has_seed(target: &str, start: &str) -> bool {
    let inputs = fs::read_dir(in_repository("fuzz/corpus").join(target)).into_iter().flatten();
    inputs.flatten().any(|input| input.file_name().to_string_lossy().starts_with(start))
}

/// A folder with two files, which an input holds with a zero byte between them.
pub fn two_files(input: &[u8], names: [&str; 2]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in names.into_iter().zip(input.splitn(2, |&byte| byte == 0)) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

/// Gives a header its tensors, as zeros, so that no mutation is spent on their values.
pub fn add_data(path: &Path) {
    if let Ok(file) = File::options().write(true).open(path) {
        file.set_len(file.metadata().unwrap().len() + DATA_BYTES).unwrap();
    }
}

/// Opens a model and uses its tokenizer. Any error is a right answer.
pub fn open(model: &Path) -> opsel_ops::Result<()> {
    let checkpoint = Checkpoint::open(model)?;
    checkpoint.stop_tokens();
    if let Some(tokenizer) = checkpoint.tokenizer()? {
        tokenizer.decode(&tokenizer.encode(" The tide, 12 é</s>\n")?)?;
    }
    Ok(())
}
