//! The chip's arithmetic, in `f32`. It is rounded when it is stored.

use opsel::ops::GreedyArgmax;

use crate::memory::View;

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_lanes, a_rest), mut sums) = (a.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a_lanes.iter().zip(b.as_chunks::<16>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(&b[a.len() - a_rest.len()..]).map(|(a, b)| a * b).sum::<f32>()
}

pub fn add(a: &View, b: &View) -> Vec<f32> {
    a.read().iter().zip(b.read().iter().cycle()).map(|(a, b)| a + b).collect()
}

pub fn product(x: &View, weight: &[f32]) -> Vec<f32> {
    x.read().chunks(x.cols).flat_map(|x| weight.chunks(x.len()).map(|row| dot(x, row))).collect()
}

pub fn gated(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

/// The norm of each group of `values`, which have the layout of `x`.
pub fn norm(values: &[f32], x: &View, weight: &[f32], epsilon: f32) -> Vec<f32> {
    let normed = values.chunks(weight.len()).enumerate().flat_map(|(index, group)| {
        let row = index * weight.len() / x.cols;
        let padding: f32 = (x.cols..x.cols + x.overread).map(|col| x.get(row, col).powi(2)).sum();
        let factor = ((dot(group, group) + padding) / group.len() as f32 + epsilon).powf(-0.5);
        group.iter().zip(weight).map(move |(value, weight)| value * factor * weight)
    });
    normed.collect()
}

pub fn argmax(x: &View) -> Vec<f32> {
    let best =
        |row| (0..x.cols + x.overread).fold(0, |best, col| if x.get(row, col) > x.get(row, best) { col } else { best });
    let is_sound = |row| x.get(row, best(row)).is_finite() && !(0..x.cols).any(|col| x.get(row, col).is_nan());
    (0..x.rows).map(|row| if is_sound(row) { best(row) as f32 } else { GreedyArgmax::NO_TOKEN as f32 }).collect()
}

/// The cosines and then the sines of one position.
pub fn cos_sin(frequencies: &[f32], factor: f32, position: usize) -> Vec<f32> {
    let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * factor).collect()
}

pub fn rotate(x: &View, cos_sin_of_row: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    let mut out = x.read();
    for (index, row) in out.chunks_mut(x.cols).enumerate() {
        let cos_sin = cos_sin_of_row(index);
        let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
        for (first, second) in row.chunks_mut(cos_sin.len()).map(|head| head.split_at_mut(cos.len())) {
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
    out
}

pub struct Attention {
    pub head_dim: usize,
    pub block_size: usize,
    pub window: usize,
    pub scale: f32,
}

impl Attention {
    pub fn run(&self, [queries, keys, values, positions, sequences, blocks]: &[View; 6]) -> Vec<f32> {
        let Self { head_dim, block_size, window, scale } = *self;
        let mut out = Vec::new();
        for row in 0..queries.rows {
            let (sequence, end) = (sequences.id(row, 0) % blocks.rows, positions.id(row, 0) + 1);
            let slot = |at: usize| {
                (blocks.id(sequence, at / block_size % blocks.cols) * block_size + at % block_size) % keys.rows
            };
            let seen: Vec<_> =
                (end.saturating_sub(window)..end).map(slot).map(|at| [keys.row(at), values.row(at)]).collect();
            for (head, query) in queries.row(row).chunks(head_dim).enumerate() {
                let start = head / (queries.cols / keys.cols) * head_dim;
                let scores: Vec<_> = seen.iter().map(|[key, _]| scale * dot(query, &key[start..])).collect();
                let top = scores.iter().copied().fold(f32::MIN, f32::max);
                let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
                let mut mixed = vec![0.0; head_dim];
                for (score, [_, value]) in scores.iter().zip(&seen) {
                    let share = (score - top).exp() / total;
                    mixed.iter_mut().zip(&value[start..]).for_each(|(sum, value)| *sum += share * value);
                }
                out.extend(mixed);
            }
        }
        out
    }
}
