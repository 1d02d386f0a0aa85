//! The matrix as one page with no script and no outside file, in which a cell opens to its evidence.

use minijinja::{Environment, Value, context};
use opsel_ops::{Error, Result};

use super::evidence::{Case, Status};
use super::table::{Column, LANE_HEADER, LEGEND, MODELS_TITLE, OPS_TITLE, Row, Table};

pub(super) fn render(Table { columns, ops, models }: &Table<'_>) -> Result<String> {
    let rows = |rows: &[Row], details: fn(&Column<'_>, &str) -> Option<Value>| {
        let row = |Row { name, cells }: &Row| {
            let cells = cells.iter().zip(columns).map(|(cell, column)| {
                context! { lane => column.lane.name, details => details(column, name), ..Value::from_serialize(cell) }
            });
            context! { name, cells => Value::from_iter(cells) }
        };
        Value::from_iter(rows.iter().map(row))
    };
    let page = context! {
        legend => LEGEND,
        lane_header => LANE_HEADER,
        lanes => Vec::from_iter(columns.iter().map(Column::facts)),
        sections => [
            context! { id => "op", first => "Op", title => OPS_TITLE, rows => rows(ops, op_details) },
            context! { id => "model", first => "Model", title => MODELS_TITLE, rows => rows(models, model_details) },
        ],
    };
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    // The name's ending turns escaping on.
    let rendered = templates.render_named_str("page.html", include_str!("page.html"), page);
    rendered.map_err(|error| Error::input(format!("cannot render the page: {error}")))
}

/// The share of its limit that an error takes. It is infinite for any error of an exact op.
fn share(error: f32, limit: f32) -> f32 {
    if error == 0.0 { 0.0 } else { error / limit }
}

fn measured(error: f32, limit: f32) -> Value {
    let figure = |value: f32| match value {
        0.0 => "0".to_owned(),
        1e30.. => "unbounded".to_owned(),
        _ => format!("{value:.1e}"),
    };
    let percent = (100.0 * share(error, limit)).min(100.0).round() as u32;
    context! { error => figure(error), limit => figure(limit), percent, is_over => error > limit }
}

fn op_details(column: &Column<'_>, name: &str) -> Option<Value> {
    let (_, result) = column.op(name)?;
    let rank = |case: &Case| [Status::Failed, Status::Declined].iter().position(|it| *it == case.status).unwrap_or(2);
    let used = |case: &Case| case.error.zip(case.limit).map_or(0.0, |(error, limit)| share(error, limit));
    let mut cases: Vec<_> = result.cases.iter().collect();
    cases.sort_by(|a, b| rank(a).cmp(&rank(b)).then(used(b).total_cmp(&used(a))));
    let cases = cases.into_iter().map(|case| {
        let known = column.lane.known_case(name, &case.case, &case.provider).filter(|_| case.status == Status::Failed);
        let measured = case.error.zip(case.limit).map(|(error, limit)| measured(error, limit));
        context! { known, measured, ending => case.ending(), ..Value::from_serialize(case) }
    });
    let lean = |(provider, growth): (&String, &f32)| {
        let way = if *growth < 0.0 { "small" } else { "large" };
        format!("the results of {provider} are on average {:.2}% too {way}", growth.abs() * 100.0)
    };
    let biased = Vec::from_iter(result.biased.iter().map(lean));
    Some(context! { op => result, biased, cases => Value::from_iter(cases) })
}

fn model_details(column: &Column<'_>, name: &str) -> Option<Value> {
    let (_, result) = column.model(name)?;
    let measured = result.gate.as_ref().map(|gate| measured(gate.logprob_error_nats, gate.logprob_limit_nats));
    Some(context! { model => result, measured, known => column.lane.known_model(name) })
}
