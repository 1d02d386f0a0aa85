// What comes before every kernel: its operands, its numbers and the entry point, which calls the kernel's `work`.
//
// An operand is a matrix in pieces of whole rows, and a dispatch binds one piece of each. `NAME_at(row)` is where a row
// starts in the bound piece. A kernel asks `NAME_has(row)` before it touches a row that it has looked up, and leaves a
// row that is elsewhere to the dispatch that binds it.
{% if cooperative is defined %}
enable f16;
enable wgpu_cooperative_matrix;
{% endif %}

struct Numbers {
    {% for name, type in numbers %}
    {{ name }}: {{ type }},
    {% endfor %}
}
var<immediate> p: Numbers;

{% from "formats.wgsl" import reader %}
{% for it in operands %}
@group(0) @binding({{ loop.index0 }})
var<storage, {{ "read_write" if it.writes else "read" }}> {{ it.name }}: array<{{ it.element }}>;
{% if it.axis != "Whole" %}
fn {{ it.name }}_at(row: u32) -> u32 { return (row - p.{{ it.name }}_first) * p.{{ it.name }}_stride; }
{% endif %}
{% if it.axis in ["Outputs", "Any"] %}
fn {{ it.name }}_has(row: u32) -> bool { return row >= p.{{ it.name }}_first && row < p.{{ it.name }}_end; }
{% endif %}
{% if it.format %}{{ reader(it.name, it.format) }}{% endif %}
{% endfor %}

const LANES = {{ lanes }}u;
const NONE = 0xffffffffu;
// Below any score. Some compilers assume that there are no infinities.
const LOWEST = -1e38f;

var<private> lane: u32;
var<private> subgroup: u32;
var<private> subgroup_count: u32;
var<private> lane_in_subgroup: u32;

@compute @workgroup_size(LANES)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) index: u32,
    {% if subgroups %}
    @builtin(subgroup_id) own_subgroup: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) own_lane: u32,
    {% endif %}
) {
    lane = index;
    {% if subgroups %}
    subgroup = own_subgroup;
    subgroup_count = count;
    lane_in_subgroup = own_lane;
    {% endif %}
    let group = id.y * {{ grid_width }}u + id.x;
    if group < p.groups {
        work(group);
    }
}

// A function that gives every lane the combination of all lanes' values. All lanes must call it together.
{% macro reduction(name, type, across, combine) %}
{% if subgroups %}
var<workgroup> {{ name }}_parts: array<{{ type }}, LANES / 4u>;
fn {{ name }}(value: {{ type }}) -> {{ type }} {
    let own = {{ across }}(value);
    if lane_in_subgroup == 0u {
        {{ name }}_parts[subgroup] = own;
    }
    workgroupBarrier();
    var a = {{ name }}_parts[0];
    for (var part = 1u; part < subgroup_count; part++) {
        let b = {{ name }}_parts[part];
        a = {{ combine }};
    }
    workgroupBarrier();
    return a;
}
{% else %}
var<workgroup> {{ name }}_parts: array<{{ type }}, LANES>;
fn {{ name }}(value: {{ type }}) -> {{ type }} {
    {{ name }}_parts[lane] = value;
    workgroupBarrier();
    for (var half = LANES / 2u; half > 0u; half /= 2u) {
        if lane < half {
            let a = {{ name }}_parts[lane];
            let b = {{ name }}_parts[lane + half];
            {{ name }}_parts[lane] = {{ combine }};
        }
        workgroupBarrier();
    }
    let combined = {{ name }}_parts[0];
    workgroupBarrier();
    return combined;
}
{% endif %}
{% endmacro %}
{{ reduction("total", "f32", "subgroupAdd", "a + b") }}
{{ reduction("totals", "vec4f", "subgroupAdd", "a + b") }}
{{ reduction("largest", "vec4f", "subgroupMax", "max(a, b)") }}
{{ reduction("highest", "u32", "subgroupMax", "max(a, b)") }}

fn div_ceil(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

struct Cell {
    row: u32,
    col: u32,
}

// This lane's cell, when the lanes of all workgroups run along rows of `cols`. The last ones lie past `p.end_row`.
fn own_cell(group: u32, cols: u32) -> Cell {
    let index = group * LANES + lane;
    return Cell(p.first_row + index / cols, index % cols);
}

// `values`, with zeros in place of what lies in a row's padding.
fn unpadded(values: vec4f, col: u32, cols: u32) -> vec4f {
    return select(vec4f(), values, col + vec4u(0u, 1u, 2u, 3u) < vec4u(cols));
}

// An integer that sorts as the float does, with both zeros equal.
fn sort_key(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn sigmoid(value: f32) -> f32 {
    let small = exp(-abs(value));
    return select(1.0, small, value < 0.0) / (1.0 + small);
}

// The built-in `tanh` overflows on some drivers, and has few digits near zero on others.
fn capped(value: f32, cap: f32) -> f32 {
    let t = value / cap;
    let series = t * (1.0 + t * t * (-1.0 / 3.0 + t * t * (2.0 / 15.0 - t * t * (17.0 / 315.0))));
    return cap * select(2.0 * sigmoid(2.0 * t) - 1.0, series, abs(t) < 0.2);
}

{% include kernel ~ ".wgsl" %}
