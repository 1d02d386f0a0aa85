//! A scratch repository with a support matrix.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use opsel::proof::Matrix;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Ran, opsel_at, read_json};

pub struct Repository(TempDir);

impl Repository {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// It has the model `llama`, and a lane of each device.
    pub fn with_lanes(devices: &[&str]) -> Self {
        let repository = Self::empty();
        for (kind, file) in
            [("fixtures", "config.json"), ("fixtures", "model.safetensors"), ("goldens", "goldens.json")]
        {
            repository
                .write(&format!("{kind}/{file}"), fs::read(Path::new(kind).join("tiny-llama").join(file)).unwrap());
        }
        devices.iter().for_each(|device| repository.write(&format!("{device}/lib.rs"), "kernels\n"));
        let lanes = Value::from_iter(devices.iter().map(|it| json!({ "name": it, "device": it, "sources": [it] })));
        let plan = json!({ "version": 1, "models": [model("llama")], "lanes": lanes });
        repository.write("matrix/lanes.json", plan.to_string());
        repository
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file as if before the binary was built.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = read_json(self.path(name));
        edit(&mut value);
        self.write(name, value.to_string());
    }

    pub fn edit_plan(&self, edit: impl FnOnce(&mut Value)) {
        self.edit("matrix/lanes.json", edit);
    }

    /// Runs the binary, which lacks the device `npu`.
    pub fn matrix(&self, flags: &str) -> Ran {
        opsel_at(&format!("matrix --root {{}} {flags}"), self.0.path())
    }

    /// The matrix in this process, which has it.
    pub fn open(&self) -> Matrix {
        Matrix::open(self.0.path()).unwrap()
    }

    /// Renders the page, which must hold `row`.
    #[track_caller]
    pub fn shows(&self, row: &str) {
        self.matrix("--render").exits(0);
        let page = self.read("matrix.md");
        assert!(page.contains(row), "no {row:?} in {page}");
    }
}

/// A row for the repository's one checkpoint.
pub fn model(name: &str) -> Value {
    json!({ "name": name, "model": "fixtures", "goldens": "goldens" })
}
