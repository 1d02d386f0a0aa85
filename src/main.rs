//! The `opsel` binary.

fn main() -> std::process::ExitCode {
    opsel::cli::main()
}
