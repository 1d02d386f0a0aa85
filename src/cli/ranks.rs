//! `--tensor-parallel`: a command as one of the processes that `mpirun` has started.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{process, thread};

use clap::ArgMatches;
use opsel_models::{Follower, agree};
use opsel_mpi::Job;
use opsel_ops::ErrorKind;

use super::{Cli, Command, Exit, Failure, Output, embedded, execute, output};

/// The arguments in which ranks may differ.
const OWN: [&str; 4] = ["model", "device_opt", "threads", "root"];

/// Has rank 0 run the command and the others follow it, and returns this process's exit code.
pub(super) fn run(mut cli: Cli, matches: &ArgMatches, is_check: bool, out: &mut Output) -> u8 {
    let patience = Duration::from_secs(cli.flags.rank_timeout);
    let job = match within(patience, "started", || Job::join(patience)) {
        Ok(job) => job,
        Err(error) => return Failure::from(error).report(is_check, out) as u8,
    };
    let (ranks, rank) = (job.ranks().clone(), job.ranks().rank());
    let code = match take_part(&mut cli, matches, &job) {
        Err(failure) if rank == 0 || ranks.is_out_of_step() => failure.report(is_check, out) as u8,
        Err(_) => Exit::Done as u8,
        Ok(()) if rank == 0 => {
            let code = execute(&cli, is_check, out);
            // A rank that is lost by now has not seen the job through.
            let parting = || Follower::dismiss(&ranks).and_then(|()| ranks.answers(&[]));
            if let Some(Err(error)) = (!ranks.is_out_of_step()).then(parting) {
                output::to_stderr(&format!("error: {error}\n"));
            }
            code
        }
        Ok(()) => follow(&cli, matches, &job).map_or_else(
            |failure| {
                ranks.fall_out_of_step();
                output::to_stderr(&format!("error: rank {rank}: {}\n", failure.message()));
                Exit::Failed as u8
            },
            |()| Exit::Done as u8,
        ),
    };
    if ranks.is_out_of_step() {
        job.abort(code.max(Exit::Failed as u8));
    }
    within(patience, "finished", || job.finish());
    code
}

/// Checks that the ranks are one job, and gives this one its share of the machine.
fn take_part(cli: &mut Cli, matches: &ArgMatches, job: &Job) -> Result<(), Failure> {
    let (ranks, flags) = (job.ranks(), &mut cli.flags);
    agree(ranks, &arguments(matches))?;
    let (asked, size) = (flags.tensor_parallel.map_or(1, usize::from), ranks.size());
    if asked != size {
        return Err(Failure::input(format!(
            "--tensor-parallel is {asked}, but MPI's world has {size}: start it with `mpirun -n {asked}`, of the MPI that \
             this program was built with"
        )));
    }
    for (_, value) in &mut flags.device_opt {
        *value = value.replace("{rank}", &job.local_rank().to_string());
    }
    let cores = thread::available_parallelism().map_or(1, usize::from) / job.local_size();
    (flags.threads, flags.ranks) = (flags.threads.or(Some(cores.clamp(1, 1024) as u16)), Some(ranks.clone()));
    match &cli.command {
        Command::Profile(_) | Command::Ops | Command::Devices(_) => {
            Err(Failure::input("this command takes no --tensor-parallel"))
        }
        _ => Ok(()),
    }
}

fn arguments(matches: &ArgMatches) -> BTreeMap<String, String> {
    let Some((command, matches)) = matches.subcommand() else { return BTreeMap::new() };
    let argument = |id: &clap::Id| {
        let values = matches.try_get_raw(id.as_str()).ok()??.map(|value| format!("`{}`", value.display()));
        Some((format!("--{}", id.as_str().replace('_', "-")), Vec::from_iter(values).join(" ")))
    };
    // A group, whose name is its struct's, only lists which of its flags were given.
    let shared = matches.ids().filter(|id| !OWN.contains(&id.as_str()) && !id.as_str().starts_with(char::is_uppercase));
    shared.filter_map(argument).chain([("their command".to_owned(), command.to_owned())]).collect()
}

fn follow(cli: &Cli, matches: &ArgMatches, job: &Job) -> Result<(), Failure> {
    // A server's rank 0 finishes its requests when it is told to end, and needs the others for that.
    #[cfg(feature = "serve")]
    if let Command::Serve(_) = cli.command {
        for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
            signal_hook::flag::register(signal, Default::default())
                .map_err(|error| Failure::new(ErrorKind::System, error))?;
        }
    }
    let model = matches.subcommand().and_then(|(_, matches)| matches.try_get_one::<PathBuf>("model").ok()?);
    let open_model = |name: Option<&str>| match (&cli.command, name) {
        (Command::Matrix(args), Some(name)) => args.open()?.checkpoint(name),
        _ => embedded::or_open(model.map(PathBuf::as_path)),
    };
    let work = || opsel_proof::follow(job.ranks(), &cli.flags.options_for(cli.flags.device_name()), open_model);
    let done =
        catch_unwind(AssertUnwindSafe(work)).map_err(|_| Failure::new(ErrorKind::Failed, "it ended in a panic"))?;
    Ok(done.and_then(|()| job.ranks().answers(&[]).map(drop))?)
}

/// MPI's start and end wait for every rank, and cannot be told to give up.
fn within<T>(patience: Duration, what: &'static str, work: impl FnOnce() -> T) -> T {
    let (_working, done) = channel::<()>();
    thread::spawn(move || {
        if done.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            output::to_stderr(&format!(
                "error: not every rank has {what} after {} s (--rank-timeout)\n",
                patience.as_secs()
            ));
            process::abort();
        }
    });
    work()
}
