// Sums the experts' outputs, with one lane for each element.

fn logit_of(row: u32, expert: u32) -> f32 {
    return logits[logits_at(row) + expert];
}

fn rival_logit(row: u32, rival: u32) -> f32 {
    return logit_of(row, {{ "ids[ids_at(row) + rival]" if normalise else "rival" }});
}

fn share(logit: f32, top: f32) -> f32 {
    return {{ "sigmoid(logit)" if sigmoid else "exp(logit - top)" }};
}

fn work(group: u32) {
    let cell = own_cell(group, p.cols);
    if cell.row >= p.end_row {
        return;
    }
    var top = LOWEST;
    var divisor = 1.0;
    {% if normalise or not sigmoid %}
    for (var rival = 0u; rival < p.rivals; rival++) {
        top = max(top, rival_logit(cell.row, rival));
    }
    divisor = {{ "1e-20" if sigmoid else "0.0" }};
    for (var rival = 0u; rival < p.rivals; rival++) {
        divisor += share(rival_logit(cell.row, rival), top);
    }
    {% endif %}

    var sum = 0.0;
    for (var choice = 0u; choice < p.chosen; choice++) {
        let expert = ids[ids_at(cell.row) + choice];
        let weight = share(logit_of(cell.row, expert), top) / divisor{{ " * scales[expert]" if scales }};
        sum += weight * outputs[outputs_at(cell.row) + choice * p.cols + cell.col];
    }
    out[out_at(cell.row) + cell.col] = sum;
}
