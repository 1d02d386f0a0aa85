//! bf16 panels in 12 bits a weight, without loss. Decoding is bound by memory, so it gains what the bytes lose.
//!
//! Nearly every weight lies within 15 exponents of its row's largest. With the row's base subtracted, the top four bits
//! of its exponent are zero. So in a block of four lines, the first three carry the fourth in those bits. A block that
//! has a smaller weight, about one in fifty, is *spilled*: three lines stay as they are, and the fourth goes to a list
//! beside the matrix. Either way a reader gets the plain panel's bits back.
//!
//! | Lines of a panel | Hold |
//! |---|---|
//! | the first | each row's base, in both halves of its word |
//! | the next few | where its spilled lines start in the list, then a bit for each block: is it spilled? |
//! | three for each block | the weights |

use parking_lot::Mutex;

use crate::simd::{LANES, Line, Simd, prefetch};

/// Plain lines in a block.
pub(crate) const BLOCK: usize = 4;

/// The top four bits of both exponents in a word.
const SPARE: u32 = 0x7800_7800;
const SIGNS: u32 = 0x8000_8000;

/// The lines that a panel of `plain_lines` takes.
#[inline(always)]
pub(crate) fn lines(plain_lines: usize) -> usize {
    let blocks = plain_lines / BLOCK;
    1 + (1 + blocks.div_ceil(32)).div_ceil(LANES) + 3 * blocks
}

pub(crate) fn compress(plain: &[Line], out: &mut [Line], spilled: &Mutex<Vec<Line>>) {
    let (bases, plain) = (bases(plain), plain.as_chunks::<BLOCK>().0);
    let (header, blocks) = out.split_at_mut(out.len() - 3 * plain.len());
    header[0] = bases;
    let index: &mut [u32] = bytemuck::must_cast_slice_mut(&mut header[1..]);
    index.fill(0);
    let mut fourths = Vec::new();
    for (number, (plain, out)) in plain.iter().zip(blocks.as_chunks_mut::<3>().0).enumerate() {
        // A half whose exponent is below the base borrows from its sign.
        let mut signs = SIGNS;
        for lane in 0..LANES {
            let (base, fourth) = (bases.0[lane], plain[3].0[lane].wrapping_sub(bases.0[lane]));
            for line in plain {
                signs &= (line.0[lane] | SIGNS).wrapping_sub(base);
            }
            for (line, turn) in [4, 8, 12].into_iter().enumerate() {
                out[line].0[lane] = plain[line].0[lane].wrapping_sub(base) | fourth.rotate_right(turn) & SPARE;
            }
        }
        if signs != SIGNS {
            out.copy_from_slice(&plain[..3]);
            fourths.push(plain[3]);
            index[1 + number / 32] |= 1 << (number % 32);
        }
    }
    let mut spilled = spilled.lock();
    index[0] = u32::try_from(spilled.len()).expect("a matrix is smaller than a terabyte");
    spilled.append(&mut fourths);
}

/// For each row, the lowest of the 16 exponents that end at its largest.
fn bases(plain: &[Line]) -> Line {
    let mut largest = [0i16; 2 * LANES];
    for line in plain {
        for (largest, half) in largest.iter_mut().zip(bytemuck::must_cast_ref::<_, [i16; 2 * LANES]>(line)) {
            *largest = (half & 0x7f80).max(*largest);
        }
    }
    let base = |lane: usize| largest[2 * lane].max(largest[2 * lane + 1]).cast_unsigned().saturating_sub(15 << 7);
    Line(std::array::from_fn(|lane| u32::from(base(lane)) * 0x1_0001))
}

/// Gives back the plain lines of one panel. Its blocks must be read in order.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    bases: &'a Line,
    is_spilled: &'a [u32],
    blocks: &'a [[Line; 3]],
    /// From the next spilled line on.
    spilled: &'a [Line],
}

impl<'a> Reader<'a> {
    /// How many lines ahead of its reads it asks for the panel.
    const PREFETCH: usize = 32;

    #[inline(always)]
    pub(crate) fn new(panel: &'a [Line], blocks: usize, spilled: &'a [Line]) -> Self {
        let (header, lines) = panel.split_at(panel.len() - 3 * blocks);
        let index: &[u32] = bytemuck::must_cast_slice(&header[1..]);
        let spilled = &spilled[index[0] as usize..];
        prefetch(spilled.as_ptr());
        prefetch(spilled.as_ptr().wrapping_add(1));
        Self { bases: &header[0], is_spilled: &index[1..], blocks: lines.as_chunks().0, spilled }
    }

    /// The bits of a block's four lines.
    #[inline(always)]
    pub(crate) fn block<S: Simd>(&mut self, s: S, number: usize) -> [S::F; BLOCK] {
        let lines = &self.blocks[number];
        for line in 0..3 {
            prefetch(lines.as_ptr().wrapping_add(Self::PREFETCH + line));
        }
        let (a, b, c) = (s.load_words(&lines[0]), s.load_words(&lines[1]), s.load_words(&lines[2]));
        if self.is_spilled[number / 32] & 1 << (number % 32) != 0 {
            let fourth = s.load_words(&self.spilled[0]);
            self.spilled = &self.spilled[1..];
            prefetch(self.spilled.as_ptr().wrapping_add(1));
            return [a, b, c, fourth];
        }
        let mut fourth = s.splat(0.0);
        for line in [c, b, a] {
            let gathered = s.or(fourth, s.mask(line, SPARE));
            fourth = s.or(s.shift_left(gathered, 4), s.shift_right(gathered, 28));
        }
        let (mut block, bases) = ([s.mask(a, !SPARE), s.mask(b, !SPARE), s.mask(c, !SPARE), fourth], self.bases);
        for line in &mut block {
            *line = s.add_words(*line, s.load_words(bases));
        }
        block
    }
}

/// Undoes [`compress`].
pub(crate) fn expand<S: Simd>(s: S, panel: &[Line], spilled: &[Line], plain: &mut [Line]) {
    s.enter(
        #[inline(always)]
        || {
            let mut reader = Reader::new(panel, plain.len() / BLOCK, spilled);
            for (number, lines) in plain.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                for (line, words) in lines.iter_mut().zip(reader.block(s, number)) {
                    s.store(words, bytemuck::must_cast_mut(line));
                }
            }
        },
    );
}
