// Products of many tokens on the matrix units, which multiply f16 and sum in f32. A workgroup makes a tile of four
// matrices by four, and four of its subgroups each make a quarter.
//
// An f16 has too few digits and too small a range for the full class. So each row is scaled by a power of two, and each
// value is split into its first 11 bits and the next 11. Of the four products of such parts, three matter.
{% set format = (operands | selectattr("name", "eq", "w0") | first).format %}
{% set has_low_weights = format.kind not in ["f16", "bf16"] %}

const SIDE = {{ cooperative }}u;
alias Inputs = coop_mat{{ cooperative }}x{{ cooperative }}<f16, A>;
alias Weights = coop_mat{{ cooperative }}x{{ cooperative }}<f16, B>;
alias Sums = coop_mat{{ cooperative }}x{{ cooperative }}<f32, C>;

const TILE = 4u * SIDE;
// A row of 32 values and 8 of padding. The tile of low parts follows that of high parts.
const PITCH = 40u;
const LOW = TILE * PITCH;

var<workgroup> inputs_tile: array<f16, 2u * LOW>;
var<workgroup> weights_tile: array<f16, 2u * LOW>;
var<workgroup> results: array<f32, 4u * SIDE * SIDE>;

// A mask, since a compiler may drop a conversion to f16 and back.
fn high_part(values: vec4f) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(values) & vec4u(0xffffe000u));
}

{% for name, has_low in [("inputs", true), ("weights", has_low_weights)] %}
fn put_{{ name }}(at: u32, values: vec4f) {
    let high = high_part(values);
    {% for i in range(4) %}
    {{ name }}_tile[at + {{ i }}u] = f16(high[{{ i }}]);
    {% if has_low %}
    {{ name }}_tile[LOW + at + {{ i }}u] = f16(values[{{ i }}] - high[{{ i }}]);
    {% endif %}
    {% endfor %}
}
{% endfor %}

fn load_tiles(first_row: u32, first_output: u32, first_col: u32) {
    for (var index = lane; index < 8u * TILE; index += LANES) {
        let row = first_row + index / 8u;
        let col = first_col + index % 8u * 4u;
        var values = vec4f();
        if row < p.end_row && col < p.inputs {
            values = unpadded(x[x_at(row) + col / 4u], col, p.inputs) * x_scales[x_scales_at(row)];
        }
        put_inputs(index / 8u * PITCH + index % 8u * 4u, values);
    }
    const UNITS = 8u / w0_QUADS;
    for (var index = lane; index < TILE * UNITS; index += LANES) {
        let row = first_output + index / UNITS;
        let col = index % UNITS * 4u * w0_QUADS;
        var values = array<vec4f, w0_QUADS>();
        var scale = 0.0;
        if row < p.end_output && first_col + col < p.inputs {
            values = w0_unit(w0_at(row), (first_col + col) / (4u * w0_QUADS));
            scale = w_scales[w_scales_at(row)];
        }
        {% for i in range(2 if format.block_len == 1 else 8) %}
        put_weights(index / UNITS * PITCH + col + {{ 4 * i }}u, values[{{ i }}] * scale);
        {% endfor %}
    }
}

// Takes the tile that each quarter has put in `results` to the output.
fn store_results(first_row: u32, first_output: u32) {
    workgroupBarrier();
    for (var index = lane; index < 4u * SIDE * SIDE; index += LANES) {
        let quarter = index / (SIDE * SIDE);
        let row = first_row + quarter / 2u * TILE / 2u + index / SIDE % SIDE;
        let output = first_output + quarter % 2u * TILE / 2u + index % SIDE;
        if row < p.end_row && output < p.end_output {
            out0[out0_at(row) + output] = results[index] / x_scales[x_scales_at(row)] / w_scales[w_scales_at(output)];
        }
    }
    workgroupBarrier();
}

fn work(group: u32) {
    let token_tiles = div_ceil(p.end_row - p.first_row, TILE);
    let first_row = p.first_row + group % token_tiles * TILE;
    let first_output = p.first_output + group / token_tiles * TILE;
    let has_quarter = subgroup < 4u && first_row + subgroup / 2u * TILE / 2u < p.end_row;

    {% for i in range(4) %}
    var sums_{{ i }} = Sums();
    {% endfor %}
    for (var first_col = 0u; first_col < p.inputs; first_col += 32u) {
        load_tiles(first_row, first_output, first_col);
        workgroupBarrier();
        for (var col = 0u; col < min(32u, p.inputs - first_col) && has_quarter; col += SIDE) {
            let tokens = subgroup / 2u * TILE / 2u * PITCH + col;
            let outputs = subgroup % 2u * TILE / 2u * PITCH + col;
            {% for i in range(2) %}
            let x_high_{{ i }} = coopLoadT<Inputs>(&inputs_tile[tokens + {{ i }}u * SIDE * PITCH], PITCH);
            let x_low_{{ i }} = coopLoadT<Inputs>(&inputs_tile[LOW + tokens + {{ i }}u * SIDE * PITCH], PITCH);
            let w_high_{{ i }} = coopLoad<Weights>(&weights_tile[outputs + {{ i }}u * SIDE * PITCH], PITCH);
            {% if has_low_weights %}
            let w_low_{{ i }} = coopLoad<Weights>(&weights_tile[LOW + outputs + {{ i }}u * SIDE * PITCH], PITCH);
            {% endif %}
            {% endfor %}
            {% for i in range(4) %}
            sums_{{ i }} = coopMultiplyAdd(x_high_{{ i // 2 }}, w_high_{{ i % 2 }}, sums_{{ i }});
            sums_{{ i }} = coopMultiplyAdd(x_low_{{ i // 2 }}, w_high_{{ i % 2 }}, sums_{{ i }});
            {% if has_low_weights %}
            sums_{{ i }} = coopMultiplyAdd(x_high_{{ i // 2 }}, w_low_{{ i % 2 }}, sums_{{ i }});
            {% endif %}
            {% endfor %}
        }
        workgroupBarrier();
    }

    {% for i in range(4) %}
    if has_quarter {
        coopStoreT(sums_{{ i }}, &results[subgroup * SIDE * SIDE], SIDE);
    }
    store_results(first_row + {{ i // 2 }}u * SIDE, first_output + {{ i % 2 }}u * SIDE);
    {% endfor %}
}
