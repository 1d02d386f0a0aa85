//! How far a call's result is from one of the oracle's samples, and in what way.

use std::collections::BTreeSet;

use super::activations::Sample;
use super::pass::Node;

/// The error of a result that has a NaN, or of a sample that no result could be held to.
pub(super) const UNBOUNDED: f32 = f32::MAX;

/// The model's values at a sample's rows and columns.
pub(super) struct Reading {
    /// The calls that they come from, in order. There are several where the model split the sample's columns.
    pub(super) nodes: Vec<usize>,
    /// Whether the columns are not where the oracle has them.
    pub(super) is_rearranged: bool,
    /// Each row's values, as shares of the sample's scale.
    rows: Vec<Vec<f32>>,
    /// The root mean square of a row's errors, in the worst row.
    pub(super) error: f32,
}

impl Reading {
    /// The latest of its calls.
    pub(super) fn node(&self) -> usize {
        self.nodes[self.nodes.len() - 1]
    }
}

impl Sample<'_> {
    /// The result of call `node` at this sample's own columns, if it is as wide.
    pub(super) fn read(&self, nodes: &[Node], node: usize) -> Option<Reading> {
        let places = self.columns.iter().map(|&column| (node, column));
        (nodes[node].width() == self.width).then(|| self.at(nodes, &Vec::from_iter(places), false))
    }

    /// For each of this sample's columns, the nearest column of any of the `candidates`. A model may split a fused
    /// projection or reorder its outputs, and eight values agree by chance in no column.
    ///
    /// It gives up at the first column that alone would take the error over `bound`.
    pub(super) fn gather(&self, nodes: &[Node], candidates: &[usize], bound: f32) -> Option<Reading> {
        let most = (self.values.len() * self.columns.len()) as f32 * bound * bound;
        let nearest = |index: usize| {
            let miss = |node: usize, column: usize| -> f32 {
                let of_row = |row: usize| nodes[node].rows[row][column] / self.scales[row] - self.values[row][index];
                (0..self.values.len()).map(of_row).map(|miss| miss * miss).sum::<f32>().min(UNBOUNDED)
            };
            let places = candidates.iter().flat_map(|&node| (0..nodes[node].width()).map(move |column| (node, column)));
            let misses = places.map(|(node, column)| (miss(node, column), (node, column)));
            misses.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|(miss, _)| *miss <= most).map(|(_, place)| place)
        };
        Some(self.at(nodes, &(0..self.columns.len()).map(nearest).collect::<Option<Vec<_>>>()?, true))
    }

    /// `places` has a call and one of its columns for each of this sample's columns.
    fn at(&self, nodes: &[Node], places: &[(usize, usize)], is_rearranged: bool) -> Reading {
        let values =
            |(row, scale): (usize, &f32)| places.iter().map(|&(node, at)| nodes[node].rows[row][at] / scale).collect();
        let rows: Vec<_> = self.scales.iter().enumerate().map(values).collect();
        let nodes = BTreeSet::from_iter(places.iter().map(|place| place.0)).into_iter().collect();
        Reading { error: self.error(&rows, |_, _, value| value), nodes, is_rearranged, rows }
    }

    /// The error of `rows`, once `change` has mapped each row, column and value to a new value.
    fn error(&self, rows: &[Vec<f32>], change: impl Fn(usize, usize, f32) -> f32) -> f32 {
        let of_row = |(row, found): (usize, &Vec<f32>)| {
            let misses = found.iter().enumerate().map(|(col, &it)| change(row, col, it) - self.values[row][col]);
            // `min` also turns a NaN into the largest error.
            (misses.map(|miss| miss * miss).sum::<f32>() / found.len() as f32).sqrt().min(UNBOUNDED)
        };
        rows.iter().enumerate().map(of_row).fold(0.0, f32::max)
    }

    /// The factor, if there is one, by which `found` is this sample within the limit.
    pub(super) fn factor(&self, found: &Reading) -> Option<f32> {
        let pairs = || found.rows.iter().flatten().zip(self.values.iter().flatten());
        let factor = pairs().map(|(a, b)| a * b).sum::<f32>() / pairs().map(|(_, b)| b * b).sum::<f32>();
        (self.error(&found.rows, |_, _, value| value / factor) <= self.limit).then_some(factor)
    }

    /// Whether adding one vector to every row would bring `found` within the limit.
    pub(super) fn is_offset(&self, Reading { rows, .. }: &Reading) -> bool {
        let offset = |col: usize| {
            let misses = (0..rows.len()).map(|row| (rows[row][col] - self.values[row][col]) * self.scales[row]);
            misses.sum::<f32>() / rows.len() as f32
        };
        rows.len() > 1 && self.error(rows, |row, col, value| value - offset(col) / self.scales[row]) <= self.limit
    }
}
