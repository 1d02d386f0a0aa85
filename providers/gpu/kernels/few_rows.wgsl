// Products of a few tokens, which are bound by how fast the weights can be read. A workgroup takes four rows of one
// weight, and its lanes read them side by side in wide loads. Up to three weights share a dispatch.
{% include "products.wgsl" %}

const TOKENS = {{ tokens }}u;

{% for index in range(weights) %}
{% set w = "w" ~ index %}
{% set is_dense = (operands | selectattr("name", "eq", w) | first).format.block_len == 1 %}
// For each token, its products with the four rows from `first` on. Rows that are not bound give some finite number.
fn {{ w }}_products(first: u32, starts: array<u32, TOKENS>) -> array<vec4f, TOKENS> {
    {% for row in range(4) %}
    let row_{{ row }} = {{ w }}_at(clamp(first + {{ row }}u, p.{{ w }}_first, p.{{ w }}_end - 1u));
    {% endfor %}
    {% for token in range(tokens) %}
    var sums_{{ token }} = vec4f();
    {% endfor %}
    for (var unit = lane; unit * 4u * {{ w }}_QUADS < p.inputs; unit += LANES) {
        {% for row in range(4) %}
        let unit_{{ row }} = {{ w }}_unit(row_{{ row }}, unit);
        {% endfor %}
        {% for quad in range(2 if is_dense else 8) %}
        {
            let col = 4u * (unit * {{ w }}_QUADS + {{ quad }}u);
            let rows = mat4x4f({% for row in range(4) %}unit_{{ row }}[{{ quad }}], {% endfor %});
            {% for token in range(tokens) %}
            {% set inputs = "input_quad(starts[" ~ token ~ "], col)" %}
            sums_{{ token }} += {{ "unpadded(" ~ inputs ~ ", col, p.inputs)" if is_dense else inputs }} * rows;
            {% endfor %}
        }
        {% endfor %}
    }
    return array({% for token in range(tokens) %}totals(sums_{{ token }}), {% endfor %});
}
{% endfor %}

{% if routing %}
fn work(group: u32) {
    let tiles = div_ceil(p.outputs, 4u);
    let item = group / tiles;
    let expert = expert_of(item);
    let output = group % tiles * 4u;
    let first = expert * p.outputs + output;
    if first + 3u >= p.w0_first && first < p.w0_end {
        let sums = w0_products(first, array(item_start(item)))[0];
        if lane < 4u {
            store_item(item, expert, output + lane, sums[lane]);
        }
    }
}
{% else %}
fn work(group: u32) {
    // Workgroups that read the same weights are neighbours, so all but one find them in a cache.
    let token_tiles = div_ceil(p.end_row - p.first_row, TOKENS);
    let first_row = p.first_row + group % token_tiles * TOKENS;
    let starts = array({% for token in range(tokens) %}row_start(min(first_row + {{ token }}u, p.end_row - 1u)), {% endfor %});
    let row = first_row + lane / 4u;
    var tile = group / token_tiles;

    {% for index in range(1 if gated else weights) %}
    {
        let end = clamp(p.w{{ index }}_end, p.first_output, p.end_output);
        let tiles = div_ceil(end - p.first_output, 4u);
        if tile < tiles {
            let first = p.first_output + 4u * tile;
            var sums = w{{ index }}_products(first, starts);
            {% if gated %}
            var ups = w1_products(first, starts);
            {% endif %}
            if lane < 4u * TOKENS && row < p.end_row && first + lane % 4u < end {
                let sum = sums[lane / 4u][lane % 4u];
                out{{ index }}[out{{ index }}_at(row) + first + lane % 4u] = sum{{ " * sigmoid(sum) * ups[lane / 4u][lane % 4u]" if gated }};
            }
            return;
        }
        tile -= tiles;
    }
    {% endfor %}
}
{% endif %}
