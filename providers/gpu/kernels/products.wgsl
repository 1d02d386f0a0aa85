// What the kernels for products share.

// Four inputs from column `col` of the part of `x` that begins at the float `start`.
fn input_quad(start: u32, col: u32) -> vec4f {
    {% if aligned %}
    return x[(start + col) / 4u];
    {% else %}
    let at = min(vec4u(start + col) + vec4u(0u, 1u, 2u, 3u), vec4u(start + p.inputs - 1u));
    return vec4f(x[at.x], x[at.y], x[at.z], x[at.w]);
    {% endif %}
}

fn row_start(row: u32) -> u32 {
    return x_at(row){{ " * 4u" if aligned }};
}

{% if routing %}
// An item is one choice of one token. The experts' matrices lie one below the other in `w0`.
fn expert_of(item: u32) -> u32 {
    return {{ "ids[ids_at(p.first_row + item / p.chosen) + item % p.chosen]" if routing == "ids" else "item % p.chosen" }};
}

fn item_start(item: u32) -> u32 {
    return row_start(p.first_row + item / p.chosen) + item % p.chosen * p.part_stride;
}

fn store_item(item: u32, expert: u32, output: u32, value: f32) {
    let row = expert * p.outputs + output;
    if output < p.outputs && w0_has(row) {
        out0[out0_at(p.first_row + item / p.chosen) + item % p.chosen * p.outputs + output] = value{{ " + biases[row]" if biases }};
    }
}
{% endif %}
