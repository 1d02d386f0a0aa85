// Turns the first `p.turned` features of each head, with one lane for each element.

fn work(group: u32) {
    let cell = own_cell(group, p.cols);
    if cell.row >= p.end_row {
        return;
    }
    let angles = {{ "positions[positions_at(cell.row)]" if by_position else "cell.row" }};
    if !table_has(angles) {
        return;
    }
    let at = x_at(cell.row) + cell.col;
    let i = cell.col % p.head_dim;
    let half = p.turned / 2u;
    var result = x[at];
    if i < p.turned {
        let pair = table_at(angles) + i % half;
        let partner = x[select(at - half, at + half, i < half)];
        result = result * table[pair] + select(partner, -partner, i < half) * table[pair + half];
    }
    out[out_at(cell.row) + cell.col] = result;
}
