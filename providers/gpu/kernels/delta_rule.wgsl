// The gated delta rule. The columns of a head's state do not meet, so each lane keeps one in registers and passes along
// the tokens.
{% include "recurrent.wgsl" %}

const KEY_DIM = {{ key_dim }}u;

fn softplus(value: f32) -> f32 {
    let small = exp(-abs(value));
    // The logarithm has few digits near 1.
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * (0.25 - small * 0.2))));
    return max(value, 0.0) + select(log(1.0 + small), series, small < 0.08);
}

fn work(group: u32) {
    let index = group * LANES + lane;
    let cols = p.value_heads * p.value_dim;
    let stretch = stretch_of(index / cols);
    if stretch.first_row >= stretch.end_row {
        return;
    }
    let col = index % cols;
    let head = col / p.value_dim;
    let own = stretch.state + head * KEY_DIM * p.value_dim + col % p.value_dim;
    var column: array<f32, KEY_DIM>;
    for (var i = 0u; i < KEY_DIM; i++) {
        column[i] = state[own + i * p.value_dim];
    }

    for (var row = stretch.first_row; row < stretch.end_row; row++) {
        let query = qkv_at(row) + head / (p.value_heads / p.key_heads) * KEY_DIM;
        let key = query + p.key_heads * KEY_DIM;
        let value = qkv[qkv_at(row) + 2u * p.key_heads * KEY_DIM + col];
        let decay = exp(-exp(a_log[head]) * softplus(a[a_at(row) + head] + dt_bias[head]));

        var squares = vec2f(1e-6);
        var recalled = 0.0;
        for (var i = 0u; i < KEY_DIM; i++) {
            let pair = vec2f(qkv[query + i], qkv[key + i]);
            squares += pair * pair;
            recalled += pair.y * column[i];
        }
        let norms = sqrt(squares);
        let delta = sigmoid(b[b_at(row) + head]) * (value - recalled * decay / norms.y) / norms.y;

        var result = 0.0;
        for (var i = 0u; i < KEY_DIM; i++) {
            column[i] = column[i] * decay + qkv[key + i] * delta;
            result += qkv[query + i] * column[i];
        }
        out[out_at(row) + col] = result / (norms.x * sqrt(f32(KEY_DIM)));
    }

    for (var i = 0u; i < KEY_DIM; i++) {
        state[own + i * p.value_dim] = column[i];
    }
}
