//! The host's side of the kernels in `kernels/`: their circular buffers, their arguments and their split among cores.
//!
//! TT-NN does what it does well in one program: matmuls, lookups and layer norms. These do the rest.
//! They read a matrix where it lies, compute in f32, and take sizes at run time, so that each compiles once.

mod argmax;
mod attention;
mod elementwise;
mod heads;
mod rowwise;
mod streams;

use std::fmt::Write;

use opsel_ops::Result;

pub use self::argmax::argmax;
pub use self::attention::{Attention, Block, LARGEST_HEAD_DIM, Plan};
pub use self::elementwise::{Combine, Function, elementwise, narrow};
pub use self::heads::{LARGEST_UNIT, Part, Rotation, Target, heads};
pub use self::rowwise::{LONGEST_NORM, copy, norm, row_sums};
use self::streams::Streams;
use crate::ttnn::{self, Chip, Format, Program, Ring};

/// The text of these files of `kernels/`, one after another.
macro_rules! source {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../../kernels/", $file))),*) };
}
use source;

/// A kernel's arguments, in the order of its `Args`.
#[derive(Clone, Default)]
struct Words(Vec<u32>);

impl Words {
    fn sizes(mut self, sizes: &[usize]) -> Result<Self> {
        sizes.iter().try_for_each(|&size| ttnn::narrow(size).map(|size| self.0.push(size)))?;
        Ok(self)
    }

    fn word(mut self, word: u32) -> Self {
        self.0.push(word);
        self
    }

    fn number(self, number: f32) -> Self {
        self.word(number.to_bits())
    }
}

/// A reader or a writer.
enum Mover {
    Streams(Streams),
    Own(&'static str, Words),
}

/// One launch of a program.
struct Launch {
    name: &'static str,
    macros: Vec<(&'static str, &'static str)>,
    rings: Vec<Ring>,
    items: usize,
    reader: Mover,
    compute: Option<(&'static str, Words)>,
    writer: Mover,
}

impl Launch {
    fn run(self, chip: &Chip) -> Result<()> {
        let Self { name, macros, rings, items, reader, compute, writer } = self;
        let cores = items.min(chip.cores());
        let counts = Words::default().sizes(&[items, cores])?;
        let after_counts = |words: &Words| [&counts.0[..], &words.0].concat();
        let words_of = |mover: &Mover| match mover {
            Mover::Streams(streams) => streams.words(&rings).map(|words| after_counts(&words)),
            Mover::Own(_, words) => Ok(after_counts(words)),
        };
        let computes = compute.as_ref().map(|(_, words)| after_counts(words));
        let arguments = [words_of(&reader)?, words_of(&writer)?, computes.unwrap_or_default()];

        let sources = |program: &Program| {
            let names = declarations(program);
            let moves = |mover: &Mover, role: &str| match mover {
                Mover::Streams(_) => format!("#define {role}\n{}", source!("dataflow.hpp", "items.hpp", "streams.cpp")),
                Mover::Own(body, _) => [source!("dataflow.hpp", "items.hpp"), &names, body].concat(),
            };
            let computes = compute.map(|(body, _)| [source!("compute.hpp", "items.hpp"), &names, body].concat());
            [Some(moves(&reader, "READER")), Some(moves(&writer, "WRITER")), computes]
        };
        chip.launch(Program { name, macros, rings, cores }, sources, &arguments)
    }
}

fn declarations(program: &Program) -> String {
    let mut text = String::new();
    for (index, Ring { name, .. }) in program.rings.iter().enumerate() {
        let _ = writeln!(text, "constexpr uint32_t {name} = {index};\n#define HAS_{name}");
    }
    text + &program.macros.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect::<String>()
}

fn bf16_ring(name: &'static str, tiles: usize) -> Ring {
    Ring { name, format: Format::Bf16Tiles, tiles, keeps_f32: false }
}

/// The matrix unit reads 10 bits of each of its mantissas.
fn f32_ring(name: &'static str, tiles: usize) -> Ring {
    Ring { format: Format::F32Tiles, ..bf16_ring(name, tiles) }
}

fn exact_ring(name: &'static str, tiles: usize) -> Ring {
    Ring { keeps_f32: true, ..f32_ring(name, tiles) }
}

/// The largest divisor of `count` that is at most `limit`.
fn largest_divisor(count: usize, limit: usize) -> usize {
    (1..=limit).rfind(|&divisor| count.is_multiple_of(divisor)).unwrap_or(1)
}
