// Joins the partial results of attention, with one lane for each element of the output.

fn work(group: u32) {
    let cell = own_cell(group, p.cols);
    if cell.row >= p.end_row {
        return;
    }
    let len = p.out_dim + 2u;
    let start = partials_at(cell.row) + cell.col / p.out_dim * p.splits * len;
    let end = start + p.splits * len;
    var top = LOWEST;
    for (var at = start; at < end; at += len) {
        top = max(top, partials[at + p.out_dim]);
    }
    var sums = vec2f();
    for (var at = start; at < end; at += len) {
        let weight = exp(partials[at + p.out_dim] - top) * partials[at + p.out_dim + 1u];
        sums += weight * vec2f(partials[at + cell.col % p.out_dim], 1.0);
    }
    out[out_at(cell.row) + cell.col] = sums.x / sums.y;
}
