// One workgroup for each group of `p.size` features. With `adds` it first sums two tensors, and with `centres` it is a
// layer norm.

fn feature(row: u32, col: u32) -> f32 {
    return x[x_at(row) + col]{{ " + y[y_at(row) + col]" if adds }};
}

fn work(group: u32) {
    let row = p.first_row + group / p.groups_in_row;
    let start = group % p.groups_in_row * p.size;

    var mean = 0.0;
    {% if centres %}
    for (var i = lane; i < p.size; i += LANES) {
        mean += feature(row, start + i);
    }
    mean = total(mean) / f32(p.size);
    {% endif %}

    var squares = 0.0;
    for (var i = lane; i < p.size; i += LANES) {
        let value = feature(row, start + i) - mean;
        squares += value * value;
    }
    let deviation = sqrt(total(squares) / f32(p.size) + p.epsilon);

    for (var i = lane; i < p.size; i += LANES) {
        let value = feature(row, start + i);
        {% if adds %}
        sum[sum_at(row) + start + i] = value;
        {% endif %}
        out[out_at(row) + start + i] = (value - mean) / deviation * weight[i]{{ " + bias[i]" if centres }};
    }
}
