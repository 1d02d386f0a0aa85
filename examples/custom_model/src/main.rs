//! Every opsel command, with this crate's architectures and op.

use custom_model as _;

fn main() -> std::process::ExitCode {
    opsel::cli::main()
}
