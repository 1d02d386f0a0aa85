//! Times a sum over the ranks at several sizes, for the model of a step's time. Start it with `mpirun`.

use std::time::{Duration, Instant};

use opsel_mpi::Job;
use opsel_ops::Result;

fn main() -> Result<()> {
    let job = Job::join(Duration::from_secs(60))?;
    for (floats, repetitions) in [(1, 2001), (2048, 2001), (512 * 2048, 51)] {
        let (mut values, mut times) = (vec![0.0; floats], Vec::new());
        for _ in 0..repetitions {
            let start = Instant::now();
            job.ranks().sum(&mut values)?;
            times.push(start.elapsed());
        }
        times.sort_unstable();
        if job.ranks().rank() == 0 {
            println!("{:>8} bytes: {:.1?}", size_of_val(&values[..]), times[repetitions / 2]);
        }
    }
    job.finish();
    Ok(())
}
