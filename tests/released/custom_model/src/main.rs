//! Every opsel command, with this crate's architecture and op.

use custom_model as _;

fn main() -> std::process::ExitCode {
    opsel::cli::main()
}
