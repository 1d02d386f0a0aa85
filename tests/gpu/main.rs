//! The device `gpu` on whole models. With the feature `gpu` these need a driver, and use its default adapter.

#[cfg(feature = "gpu")]
mod counts;
#[cfg(feature = "gpu")]
mod on_a_driver;

use std::process::{Command, Output};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn opsel(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    command.current_dir(ROOT).args(arguments.split_whitespace());
    command
}

#[track_caller]
fn assert_refused(command: &mut Command, exit: i32, cause: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(exit) && message.contains(cause), "{command:?}: {status}: {message}");
}

#[cfg(not(feature = "gpu"))]
#[test]
fn a_build_without_the_device_says_which_feature_adds_it() {
    assert_refused(&mut opsel("gate --device gpu"), 3, "--features gpu");
}
