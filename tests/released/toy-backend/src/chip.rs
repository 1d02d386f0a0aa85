//! Stands for a vendor's SDK. Its memory holds scrambled words in column order, which the host can only copy in and out.

const SCRAMBLE: u32 = 0x5a5a_a5a5;

/// A matrix in the chip's memory.
pub struct Buffer {
    rows: usize,
    cols: usize,
    words: Vec<u32>,
}

impl Buffer {
    fn compute(rows: usize, cols: usize, element: impl Fn(usize, usize) -> f32) -> Self {
        let words = (0..rows * cols).map(|i| element(i % rows, i / rows).to_bits() ^ SCRAMBLE).collect();
        Self { rows, cols, words }
    }

    fn at(&self, row: usize, col: usize) -> f32 {
        f32::from_bits(self.words[col * self.rows + row] ^ SCRAMBLE)
    }

    /// Copies row-major values to the chip.
    pub fn write(cols: usize, values: &[f32]) -> Self {
        Self::compute(values.len() / cols, cols, |row, col| values[row * cols + col])
    }

    /// Copies them back.
    pub fn read(&self) -> Vec<f32> {
        (0..self.words.len()).map(|i| self.at(i / self.cols, i % self.cols)).collect()
    }

    /// The chip's kernel for the sum of two matrices of one shape.
    pub fn add(&self, other: &Self) -> Self {
        Self::compute(self.rows, self.cols, |row, col| self.at(row, col) + other.at(row, col))
    }

    /// The chip's kernel for `self · weightᵀ`.
    pub fn matmul_transposed(&self, weight: &Self) -> Self {
        let mut sums = vec![0.0; self.rows * weight.rows];
        for (k, column) in weight.words.chunks(weight.rows).enumerate() {
            for (row, sums) in sums.chunks_mut(weight.rows).enumerate() {
                let x = self.at(row, k);
                sums.iter_mut().zip(column).for_each(|(sum, word)| *sum += x * f32::from_bits(word ^ SCRAMBLE));
            }
        }
        Self::write(weight.rows, &sums)
    }
}
