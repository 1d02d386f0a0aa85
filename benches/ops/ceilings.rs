//! What the machine can do: the rate of reads from memory, and of f32 multiply-adds, where an "elem" is a FLOP.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use memmap2::MmapMut;

use crate::inputs::WORKING_SET;

/// A core reads faster from several streams than from one.
const STREAMS: usize = 4;
/// Registers of independent sums: enough to cover the latency of every multiply-add unit.
const REGISTERS: usize = 12;
const ROUNDS: usize = 4_000_000;

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Runs `kernel`, which must be inlined, with this CPU's widest vectors.
fn vectorised(kernel: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if has_avx512() {
        #[target_feature(enable = "avx512f")]
        fn compiled(kernel: impl FnOnce()) {
            kernel();
        }
        // SAFETY: the CPU has the feature.
        return unsafe { compiled(kernel) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn compiled(kernel: impl FnOnce()) {
            kernel();
        }
        // SAFETY: the CPU has both features.
        return unsafe { compiled(kernel) };
    }
    kernel();
}

#[inline(always)]
fn read(bytes: &[u8]) {
    let lines = bytes.as_chunks::<64>().0;
    // An odd length keeps the streams in different cache sets.
    let len = (lines.len() / STREAMS - 64) | 37;
    let mut folded = [0u8; 64];
    for at in 0..len {
        for stream in 0..STREAMS {
            for (folded, byte) in folded.iter_mut().zip(&lines[stream * len + at]) {
                *folded ^= byte;
            }
        }
    }
    black_box(folded);
}

fn multiply_add<const SUMS: usize>() {
    vectorised(
        #[inline(always)]
        || {
            let (mut sums, half) = (black_box([1.0f32; SUMS]), black_box(0.5));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = sum.mul_add(half, half);
                }
            }
            black_box(sums);
        },
    );
}

/// The time for every thread to do its work `times` times. Threads start once, since a new one can share a core for a
/// while.
fn on_each(threads: usize, times: u64, work: impl Fn(usize) + Sync) -> Duration {
    let (start, repeat) = (Instant::now(), &|thread| (0..times).for_each(|_| work(thread)));
    std::thread::scope(|scope| {
        (1..threads).for_each(|thread| drop(scope.spawn(move || repeat(thread))));
        repeat(0);
    });
    start.elapsed()
}

fn filled_memory(len: usize) -> MmapMut {
    let mut memory = MmapMut::map_anon(len).unwrap();
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(0x3c);
    memory
}

pub fn bench(criterion: &mut Criterion, threads: usize) {
    let mut group = criterion.benchmark_group("ceiling");
    group.sampling_mode(SamplingMode::Flat).sample_size(10).measurement_time(Duration::from_secs(2));
    let (share, mut memory) = (WORKING_SET / threads / 64 * 64, None);
    group.throughput(Throughput::BytesDecimal((share * threads) as u64)).bench_function("read", |b| {
        let memory = &*memory.get_or_insert_with(|| filled_memory(share * threads));
        let work = |thread| {
            vectorised(
                #[inline(always)]
                || read(&memory[thread * share..][..share]),
            );
        };
        b.iter_custom(|times| on_each(threads, times, work));
    });
    let (lanes, multiply_add): (usize, fn()) =
        if has_avx512() { (16, multiply_add::<{ 16 * REGISTERS }>) } else { (8, multiply_add::<{ 8 * REGISTERS }>) };
    let flops = (2 * lanes * REGISTERS * ROUNDS * threads) as u64;
    group.throughput(Throughput::Elements(flops)).bench_function("multiply-add", |b| {
        b.iter_custom(|times| on_each(threads, times, |_| multiply_add()));
    });
}
