//! `matrix.md`.

use super::table::{Column, LANE_HEADER, LEGEND, MODELS_TITLE, OPS_TITLE, Row, Table};
use crate::quote::one_line;

const INTRO: &str = "\
# Support matrix

`opsel matrix` renders this page from the evidence files in `matrix/evidence`. Do not edit it.
";

pub(super) fn render(Table { columns, ops, models }: &Table<'_>) -> String {
    let lane_row = |column: &Column<'_>| {
        let mut cells = column.facts().map(|fact| escape(&fact));
        if cells[1] == column.lane.device {
            cells[1] = format!("`{}`", cells[1]);
        }
        cells.to_vec()
    };
    let results = |title: &str, first: &str, rows: &[Row]| {
        let header = [first].into_iter().chain(columns.iter().map(|column| column.lane.name.as_str()));
        let row =
            |row: &Row| [escape(&row.name)].into_iter().chain(row.cells.iter().map(|it| it.text.clone())).collect();
        format!("## {title}\n\n{}", table(header, rows.iter().map(row)))
    };
    let known: Vec<Vec<_>> = columns
        .iter()
        .flat_map(|Column { lane, .. }| lane.known_failures.entries().map(move |it| (lane, it)))
        .map(|(lane, (what, reason))| [lane.name.as_str(), &what, reason].map(escape).to_vec())
        .collect();
    let mut sections = vec![
        INTRO.to_owned(),
        table(["Cell", "Means"], LEGEND.iter().map(|row| row.map(str::to_owned).to_vec())),
        format!("## Lanes\n\n{}", table(LANE_HEADER, columns.iter().map(lane_row))),
        results(OPS_TITLE, "Op", ops),
        results(MODELS_TITLE, "Model", models),
    ];
    if !known.is_empty() {
        sections.push(format!("## Known failures\n\n{}", table(["Lane", "What", "Why"], known.into_iter())));
    }
    sections.join("\n")
}

fn table<'a>(header: impl IntoIterator<Item = &'a str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let header: Vec<_> = header.into_iter().map(escape).collect();
    let rule = format!("|{}\n", "---|".repeat(header.len()));
    format!("{}{rule}{}", line(header), rows.map(line).collect::<String>())
}

/// `text` as a table's cell shows it, with no markup in it.
fn escape(text: &str) -> String {
    let chars: Vec<_> = one_line(text).chars().collect();
    let is_letter = |index: usize| chars.get(index).is_some_and(|c| c.is_alphanumeric());
    let escaped = chars.iter().enumerate().map(|(index, &c)| match c {
        '&' => "&amp;".to_owned(),
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        // Inside a word, as in x86_64, it means nothing.
        '_' if is_letter(index.wrapping_sub(1)) && is_letter(index + 1) => c.to_string(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{c}"),
        _ => c.to_string(),
    });
    escaped.collect()
}
