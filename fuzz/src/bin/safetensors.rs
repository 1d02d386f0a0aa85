//! An input is a `config.json` and the header of a safetensors file, without its length.
#![no_main]

use std::fs;

use opsel_fuzz::{add_data, in_repository, open, seed, two_files};

const FILES: [&str; 2] = ["config.json", "model.safetensors"];

fn seeds() {
    for fixture in fs::read_dir(in_repository("fixtures")).unwrap().map(Result::unwrap) {
        let [Ok(config), Ok(weights)] = FILES.map(|name| fs::read(fixture.path().join(name))) else { continue };
        let (length, rest) = weights.split_first_chunk().unwrap();
        let header = &rest[..u64::from_le_bytes(*length) as usize];
        seed("safetensors", fixture.file_name().to_str().unwrap(), &[&config[..], &[0], header].concat());
    }
}

libfuzzer_sys::fuzz_target!(init: seeds(), |input: &[u8]| {
    let folder = two_files(input, FILES);
    let weights = folder.path().join(FILES[1]);
    // A header that is not JSON is left to state its own length.
    if let Some(header) = fs::read(&weights).ok().filter(|header| header.starts_with(b"{")) {
        fs::write(&weights, [&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
        add_data(&weights);
    }
    drop(open(folder.path()));
});
