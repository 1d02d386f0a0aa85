//! An input is the header of a GGUF file.
#![no_main]

use std::fs;

use opsel_fuzz::{add_data, in_repository, open, seed};

fn seeds() {
    let file = fs::read(in_repository("fixtures/tiny-llama.gguf")).unwrap();
    let name = b"\x0d\0\0\0\0\0\0\0output.weight";
    let last = file.windows(name.len()).position(|window| window == name).unwrap();
    // Its rank, two dimensions, type and offset end the header.
    seed("gguf", "tiny-llama", &file[..last + name.len() + 32]);
}

libfuzzer_sys::fuzz_target!(init: seeds(), |header: &[u8]| {
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    fs::write(&file, header).unwrap();
    add_data(file.path());
    drop(open(file.path()));
});
