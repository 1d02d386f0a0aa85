//! Plain-text tables.

/// Aligns `rows` under `header`. A column of numbers is set to the right.
pub(super) fn render<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let is_number = |cell: &String| cell.is_empty() || cell.parse::<f64>().is_ok();
    let columns: [_; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| &row[column]);
        (cells.clone().map(|cell| cell.chars().count()).max().unwrap_or(0), cells.skip(1).all(is_number))
    });
    let line = |row: &[String; N]| {
        let cell = |(cell, &(width, numbers)): (&String, &(usize, bool))| match numbers {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        };
        row.iter().zip(&columns).map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
