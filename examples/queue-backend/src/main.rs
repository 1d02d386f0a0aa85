//! The whole command line, with the queueing device in it.

use queue_backend as _;

fn main() -> std::process::ExitCode {
    opsel::cli::main()
}
