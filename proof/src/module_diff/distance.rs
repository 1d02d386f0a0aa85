//! How far a call's result is from one of the oracle's samples, and in what way.

use super::activations::{Rounding, Sample};
use super::pass::Node;

/// The model's values at a sample's rows and columns, as shares of the sample's scales.
pub(super) type Values = Vec<Vec<f32>>;

/// The error of a result that has a NaN, or of a sample that no result could be held to.
pub(super) const UNBOUNDED: f32 = f32::MAX;

impl Sample<'_> {
    /// The result of `node` at this sample's own columns, if it is as wide.
    pub(super) fn read(&self, node: &Node) -> Option<Values> {
        let row = |(row, scale): (&Vec<f32>, &f32)| self.columns.iter().map(|&column| row[column] / scale).collect();
        (node.width() == self.width).then(|| node.rows.iter().zip(self.scales).map(row).collect())
    }

    /// For each of this sample's columns, the nearest column of any of `nodes`. A model may split a fused projection
    /// or reorder its outputs, and eight values agree by chance in no column.
    pub(super) fn gather(&self, nodes: &[&Node]) -> Option<Values> {
        let mut values = vec![Vec::new(); self.values.len()];
        for index in 0..self.columns.len() {
            let miss = |node: &Node, column: usize| -> f32 {
                let rows = node.rows.iter().zip(self.scales).zip(&self.values);
                rows.map(|((row, scale), expected)| (row[column] / scale - expected[index]).powi(2)).sum()
            };
            let columns = nodes.iter().flat_map(|node| (0..node.width()).map(move |at| (miss(node, at), node, at)));
            let (_, node, column) = columns.min_by(|a, b| a.0.total_cmp(&b.0))?;
            let found = node.rows.iter().zip(self.scales).map(|(row, scale)| row[column] / scale);
            values.iter_mut().zip(found).for_each(|(row, value)| row.push(value));
        }
        Some(values)
    }

    /// The root mean square of a row's errors, in the worst row that counts.
    ///
    /// Rounding can send a token to another expert, and so change its row wholly. That excuses one row in the full
    /// class, and up to half in the reduced.
    pub(super) fn error(&self, found: &Values) -> f32 {
        let of_row = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            let squares: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
            // `min` also turns a NaN into the largest error.
            (squares / found.len() as f32).sqrt().min(UNBOUNDED)
        };
        let mut errors: Vec<f32> = found.iter().zip(&self.values).map(of_row).collect();
        errors.sort_unstable_by(|a, b| b.total_cmp(a));
        let excused = if self.rounding == Rounding::Activations { errors.len() } else { 1 };
        if errors[0] == UNBOUNDED { UNBOUNDED } else { errors[excused.min((errors.len() - 1) / 2)] }
    }

    /// Names a factor or an offset that would bring `found` within the limit.
    pub(super) fn explain(&self, found: &Values) -> Option<String> {
        let fits = |change: &dyn Fn(usize, usize) -> f32| {
            let changed = (0..found.len()).map(|row| (0..self.columns.len()).map(|col| change(row, col)).collect());
            self.error(&changed.collect()) <= self.limit
        };
        let dot = |a: &Values, b: &Values| a.iter().flatten().zip(b.iter().flatten()).map(|(a, b)| a * b).sum::<f32>();
        let factor = dot(found, &self.values) / dot(&self.values, &self.values);
        if fits(&|row, col| found[row][col] / factor) {
            return Some(format!("the model's values are {factor:.4} times the oracle's"));
        }
        let offset = |col: usize| {
            let misses = (0..found.len()).map(|row| (found[row][col] - self.values[row][col]) * self.scales[row]);
            misses.sum::<f32>() / found.len() as f32
        };
        (found.len() > 1 && fits(&|row, col| found[row][col] - offset(col) / self.scales[row]))
            .then(|| "every token is off by the same vector, as it is when a bias is missing".to_owned())
    }
}
