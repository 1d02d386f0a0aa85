// Products of many tokens. A workgroup makes a tile of 64 tokens by 64 outputs from 32 inputs at a time, which it
// unpacks into shared memory once. Each of its 128 lanes keeps 8 tokens by 4 outputs in registers.
{% include "products.wgsl" %}

const TILE = 64u;
// A row of 8 quads and one of padding, which spreads the rows over the memory's banks.
const PITCH = 9u;

var<workgroup> inputs_tile: array<vec4f, TILE * PITCH>;
var<workgroup> weights_tile: array<vec4f, TILE * PITCH>;

{% if routing %}
// A workgroup gathers its expert's items from this many.
const WINDOW = {{ window }}u;
var<workgroup> items: array<u32, WINDOW>;
var<workgroup> found: atomic<u32>;
var<workgroup> item_count: u32;

fn start_of(token: u32) -> u32 {
    return item_start(items[token]);
}

fn store(token: u32, expert: u32, output: u32, value: f32) {
    store_item(items[token], expert, output, value);
}
{% else %}
fn start_of(token: u32) -> u32 {
    return row_start(token);
}

fn store(token: u32, expert: u32, output: u32, value: f32) {
    if output < p.end_output {
        out0[out0_at(token) + output] = value;
    }
}
{% endif %}

fn load_tiles(first_token: u32, end_token: u32, first_weight_row: u32, first_col: u32) {
    for (var index = lane; index < 8u * min(TILE, end_token - first_token); index += LANES) {
        let col = first_col + index % 8u * 4u;
        var values = vec4f();
        if col < p.inputs {
            values = unpadded(input_quad(start_of(first_token + index / 8u), col), col, p.inputs);
        }
        inputs_tile[index / 8u * PITCH + index % 8u] = values;
    }
    const UNITS = 8u / w0_QUADS;
    for (var index = lane; index < TILE * UNITS; index += LANES) {
        let row = first_weight_row + index / UNITS;
        let quad = index % UNITS * w0_QUADS;
        var values = array<vec4f, w0_QUADS>();
        if w0_has(row) && first_col + 4u * quad < p.inputs {
            values = w0_unit(w0_at(row), (first_col / 4u + quad) / w0_QUADS);
        }
        {% for i in range(2 if (operands | selectattr("name", "eq", "w0") | first).format.block_len == 1 else 8) %}
        weights_tile[index / UNITS * PITCH + quad + {{ i }}u] = values[{{ i }}];
        {% endfor %}
    }
}

fn product(first_token: u32, end_token: u32, expert: u32, first_output: u32) {
    let own_token = lane / 16u * 8u;
    let own_output = lane % 16u;
    var sums = array<vec4f, 8>();
    for (var col = 0u; col < p.inputs; col += 32u) {
        load_tiles(first_token, end_token, expert * p.outputs + first_output, col);
        workgroupBarrier();
        for (var quad = 0u; 4u * quad < min(32u, p.inputs - col) && first_token + own_token < end_token; quad++) {
            let at = own_output * PITCH + quad;
            let rows = mat4x4f({% for i in range(4) %}weights_tile[at + {{ 16 * i }}u * PITCH], {% endfor %});
            {% for i in range(8) %}
            sums[{{ i }}] += inputs_tile[(own_token + {{ i }}u) * PITCH + quad] * rows;
            {% endfor %}
        }
        workgroupBarrier();
    }
    {% for i in range(8) %}
    for (var j = 0u; j < 4u && first_token + own_token + {{ i }}u < end_token; j++) {
        store(first_token + own_token + {{ i }}u, expert, first_output + own_output + 16u * j, sums[{{ i }}][j]);
    }
    {% endfor %}
}

{% if routing %}
fn work(group: u32) {
    let all_items = (p.end_row - p.first_row) * p.chosen;
    let windows = div_ceil(all_items, WINDOW);
    let tiles = div_ceil(p.outputs, TILE);
    let first_item = group % windows * WINDOW;
    let first_output = group / windows % tiles * TILE;
    let expert = group / (windows * tiles);
    let first = expert * p.outputs + first_output;
    if first + TILE <= p.w0_first || first >= p.w0_end {
        return;
    }

    if lane == 0u {
        atomicStore(&found, 0u);
    }
    workgroupBarrier();
    for (var item = first_item + lane; item < min(all_items, first_item + WINDOW); item += LANES) {
        if expert_of(item) == expert {
            items[atomicAdd(&found, 1u)] = item;
        }
    }
    workgroupBarrier();
    if lane == 0u {
        item_count = atomicLoad(&found);
    }
    let count = workgroupUniformLoad(&item_count);
    for (var token = 0u; token < count; token += TILE) {
        product(token, count, expert, first_output);
    }
}
{% else %}
fn work(group: u32) {
    let token_tiles = div_ceil(p.end_row - p.first_row, TILE);
    product(p.first_row + group % token_tiles * TILE, p.end_row, 0u, p.first_output + group / token_tiles * TILE);
}
{% endif %}
