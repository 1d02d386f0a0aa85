// One workgroup for each row. It compares bits, since a compiler may assume that floats are finite.

const INFINITY = 0x7f800000u;

fn work(group: u32) {
    let row = p.first_row + group;
    var best = 0u;
    var best_col = NONE;
    for (var quad = lane; 4u * quad < p.cols; quad += LANES) {
        let values = logits[logits_at(row) + quad];
        {% for i in range(4) %}
        if 4u * quad + {{ i }}u < p.cols {
            let is_nan = (bitcast<u32>(values[{{ i }}]) & 0x7fffffffu) > INFINITY;
            let key = select(sort_key(values[{{ i }}]), NONE, is_nan);
            best_col = select(best_col, 4u * quad + {{ i }}u, key > best);
            best = max(best, key);
        }
        {% endfor %}
    }
    let winner = highest(best);
    let col = ~highest(select(0u, ~best_col, best == winner));
    if lane == 0u {
        let is_finite = winner > ~(INFINITY | 0x80000000u) && winner < (INFINITY | 0x80000000u);
        out[out_at(row)] = select(NONE, col, is_finite);
    }
}
