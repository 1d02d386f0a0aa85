// One lane for each element of the output.

// Unlike `min`, it keeps a NaN.
fn at_most(value: f32, limit: f32) -> f32 {
    return select(value, limit, value > limit);
}

// The normal distribution function. The polynomial is 7.1.26 of Abramowitz and Stegun, within 1.5e-7 of `erfc`.
fn normal_cdf(value: f32) -> f32 {
    let z = abs(value) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let sum = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * sum * exp(-z * z);
    return select(1.0 - tail, tail, value < 0.0);
}

fn work(group: u32) {
    let cell = own_cell(group, p.cols);
    if cell.row >= p.end_row {
        return;
    }
    let a = x[x_at(cell.row) + cell.col{{ " + p.start" if op == "slice" }}];
    {% if other == "element" %}
    let b = y[y_at(cell.row) + cell.col];
    {% elif other == "column" %}
    let b = y[y_at(cell.row)];
    {% else %}
    let b = 1.0;
    {% endif %}

    {% if op == "add" %}
    let result = a + b;
    {% elif op == "multiply" %}
    let result = a * b;
    {% elif op == "gate" %}
    let result = a * sigmoid(b);
    {% elif op == "silu" %}
    let result = a * sigmoid(a) * b;
    {% elif op == "clamped_swiglu" %}
    let gate = at_most(a, p.limit);
    let result = gate * sigmoid(p.alpha * gate) * (1.0 - at_most(-at_most(b, p.limit), p.limit));
    {% elif op == "gelu" %}
    let result = a * normal_cdf(a) * b;
    {% elif op == "gelu_tanh" %}
    let result = a * sigmoid(1.59576912 * (a + 0.044715 * a * a * a)) * b;
    {% elif op == "scale" %}
    let result = a * p.factor;
    {% elif op == "scale_by_position" %}
    let result = a * (1.0 + p.beta * log(f32(1u + b / p.period)));
    {% elif op == "soft_cap" %}
    let result = capped(a, p.cap);
    {% elif op == "slice" %}
    let result = a;
    {% endif %}
    out[out_at(cell.row) + cell.col] = result;
}
