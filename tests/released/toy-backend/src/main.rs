//! The whole command line, with the toy device in it.

use toy_backend as _;

fn main() -> std::process::ExitCode {
    opsel::cli::main()
}
