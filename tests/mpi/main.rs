//! `--tensor-parallel` under Open MPI's `mpirun`.
//!
//! The planted faults must be linked into the command, so this program is both: its ranks are itself, with [`AS_OPSEL`] set.

mod commands;
mod failures;
mod job;
mod namespaces;
mod planted;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

const AS_OPSEL: &str = "RUN_AS_OPSEL";

fn main() -> ExitCode {
    if std::env::var_os(AS_OPSEL).is_some() {
        planted::before_the_command();
        return opsel::cli::main();
    }
    macro_rules! trials {
        ($($test:path),*) => { vec![$(Trial::test(stringify!($test), || { $test(); Ok(()) })),*] };
    }
    let mut trials = trials![
        commands::every_tiny_model_with_attention_passes_its_gate_on_two_ranks,
        commands::each_command_prints_once_and_agrees_with_one_process,
        commands::a_lane_with_ranks_is_recorded_and_checked,
        commands::each_rank_gets_its_own_device_option,
        commands::a_server_answers_proves_and_ends_cleanly,
        failures::a_lost_reduction_and_a_wrong_split_fail_the_gate,
        failures::a_wrong_collective_on_one_rank_fails_conformance,
        failures::a_world_of_another_size_is_refused,
        failures::ranks_that_differ_are_refused,
        failures::a_rank_that_is_lost_ends_the_job,
        failures::a_rank_that_never_starts_ends_the_job
    ];
    #[cfg(feature = "metal")]
    trials.extend(trials![commands::a_gate_and_the_collectives_pass_on_mlx]);
    // One downloads SmolLM2, and the other needs the right to make namespaces.
    let ignored = trials![commands::smollm2_passes_its_gate_on_three_ranks, namespaces::a_gate_passes_over_tcp];
    trials.extend(ignored.into_iter().map(|trial| trial.with_ignored_flag(true)));
    // Ranks poll, so jobs that run side by side take each other's cores.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code()
}
