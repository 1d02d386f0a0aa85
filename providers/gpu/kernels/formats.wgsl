{#
`W_unit(row, unit)` gives the values of one unit of the matrix `W`, four at a time. `row` is `W_at` of the row.

A unit is 8 elements of a dense row, or 32 of a quantised one. A quantised row first holds the wide part of each block,
which is read 16 bytes at a time, and then the narrow rest of each. `Format` says which bytes those are.
#}
{% macro reader(w, format) %}
{% set kind = format.kind %}
{% set quads = 2 if format.block_len == 1 else 8 %}
const {{ w }}_QUADS = {{ quads }}u;

{% if format.block_len == 1 %}
fn {{ w }}_unit(row: u32, unit: u32) -> array<vec4f, 2> {
    {% if kind == "f32" %}
    return array(bitcast<vec4f>({{ w }}[row + 2u * unit]), bitcast<vec4f>({{ w }}[row + 2u * unit + 1u]));
    {% elif kind == "f16" %}
    let pairs = {{ w }}[row + unit];
    return array(
        vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y)),
        vec4f(unpack2x16float(pairs.z), unpack2x16float(pairs.w)),
    );
    {% else %}
    let pairs = {{ w }}[row + unit];
    let even = bitcast<vec4f>(pairs << vec4u(16u));
    let odd = bitcast<vec4f>(pairs & vec4u(0xffff0000u));
    return array(vec4f(even.x, odd.x, even.y, odd.y), vec4f(even.z, odd.z, even.w, odd.w));
    {% endif %}
}
{% else %}
{% set runs = format.block_len // 32 %}
{% set wide = format.wide // 16 %}

// The bytes from `offset` on of the narrow part of a row, as far as their word goes.
fn {{ w }}_narrow(row: u32, offset: u32) -> u32 {
    let start = row + p.inputs / {{ format.block_len }}u * {{ wide }}u;
    return {{ w }}[start + offset / 16u][offset / 4u % 4u] >> (offset % 4u * 8u);
}

fn {{ w }}_byte(words: vec4u, index: u32) -> u32 {
    return (words[index / 4u] >> (index % 4u * 8u)) & 255u;
}

// A field of `mask` in each byte.
fn {{ w }}_field(words: vec4u, shift: u32, mask: u32) -> vec4u {
    return (words >> vec4u(shift)) & vec4u(mask * 0x01010101u);
}

// What the four codes in the bytes of a word are worth, before scaling.
fn {{ w }}_levels(word: u32) -> vec4f {
    let codes = (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
    {% if format.levels %}
    // Each level is a signed byte in one of four words.
    let odd = (codes & vec4u(4u)) != vec4u();
    let early = select(vec4u({{ format.levels[0] }}u), vec4u({{ format.levels[1] }}u), odd);
    let late = select(vec4u({{ format.levels[2] }}u), vec4u({{ format.levels[3] }}u), odd);
    let words = select(early, late, codes >= vec4u(8u));
    return vec4f(bitcast<vec4i>(words << (24u - codes % 4u * 8u)) >> vec4u(24u));
    {% elif kind == "FP8" %}
    let bits = codes & vec4u(127u);
    let size = select(bitcast<vec4f>((bits + 960u) << vec4u(20u)), vec4f(bits) / 512.0, bits < vec4u(8u));
    return select(size, -size, codes > vec4u(127u));
    {% else %}
    return vec4f(codes);
    {% endif %}
}

// Each format gives the codes of the unit's halves, one in a byte, and a scale and a bias for each half.
fn {{ w }}_unit(row: u32, unit: u32) -> array<vec4f, 8> {
    let run = unit % {{ runs }}u;
    let at = row + unit / {{ runs }}u * {{ wide }}u;
    let rest = unit / {{ runs * format.blocks_sharing }}u * {{ format.narrow }}u;
    var early: vec4u;
    var late: vec4u;
    var scale: vec2f;
    var bias: vec2f;

    {% if kind == "affine" and wide == 1 %}
    let words = {{ w }}[at];
    {% for half, pair in [("early", "xxyy"), ("late", "zzww")] %}
    {{ half }} = (words.{{ pair }} >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu);
    {{ half }} = ({{ half }} | ({{ half }} << vec4u(8u))) & vec4u(0x00ff00ffu);
    {{ half }} = ({{ half }} | ({{ half }} << vec4u(4u))) & vec4u(0x0f0f0f0fu);
    {% endfor %}
    {% elif runs == 1 and wide == 2 %}
    early = {{ w }}[at];
    late = {{ w }}[at + 1u];
    {% elif runs == 1 or kind == "IQ4_XS" %}
    let words = {{ w }}[at + run];
    early = {{ w }}_field(words, 0u, 15u);
    late = {{ w }}_field(words, 4u, 15u);
    {% endif %}

    {% if kind in ["Q5_0", "Q5_1"] %}
    let end = rest + {{ format.narrow }}u;
    let fifths = ({{ w }}_narrow(row, end - 4u) & 0xffffu) | ({{ w }}_narrow(row, end - 2u) << 16u);
    // The product puts each of four bits at the bottom of a byte.
    {% for half, first in [("early", 0), ("late", 16)] %}
    {{ half }} |= ((((vec4u(fifths >> {{ first }}u) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x00204081u)
        & vec4u(0x01010101u)) << vec4u(4u);
    {% endfor %}
    {% endif %}

    {% if kind == "affine" %}
    let pair = {{ w }}_narrow(row, rest);
    {% if format.scales == "f32" %}
    let both = bitcast<vec2f>(vec2u(pair, {{ w }}_narrow(row, rest + 4u)));
    {% elif format.scales == "f16" %}
    let both = unpack2x16float(pair);
    {% else %}
    let both = bitcast<vec2f>(vec2u(pair << 16u, pair & 0xffff0000u));
    {% endif %}
    scale = both.xx;
    bias = both.yy;

    {% elif kind in ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL"] %}
    scale = unpack2x16float({{ w }}_narrow(row, rest)).xx;
    bias = scale * {{ {"Q4_0": -8, "Q5_0": -16, "Q8_0": -128, "IQ4_NL": 0}[kind] }}.0;
    {% if kind == "Q8_0" %}
    early ^= vec4u(0x80808080u);
    late ^= vec4u(0x80808080u);
    {% endif %}

    {% elif kind in ["Q4_1", "Q5_1"] %}
    let both = unpack2x16float({{ w }}_narrow(row, rest));
    scale = both.xx;
    bias = both.yy;

    {% elif kind == "MXFP4" %}
    // Half the power of two, as the levels are doubled.
    let exponent = {{ w }}_narrow(row, rest) & 255u;
    scale = vec2f(bitcast<f32>(select((exponent - 1u) << 23u, 0x00200000u << (exponent & 1u), exponent < 2u)));

    {% elif kind == "FP8" %}
    scale = vec2f(bitcast<f32>({{ w }}_narrow(row, rest)));

    {% elif kind == "IQ4_XS" %}
    let head = {{ w }}_narrow(row, rest);
    let factor = (({{ w }}_narrow(row, rest + 4u) >> (4u * run)) & 15u) | (((head >> (16u + 2u * run)) & 3u) << 4u);
    scale = unpack2x16float(head).xx * (f32(factor) - 32.0);

    {% elif kind == "Q2_K" %}
    {% for half in ["early", "late"] %}
    {{ half }} = {{ w }}_field({{ w }}[at + {{ loop.index }}u + run / 4u * 2u], run % 4u * 2u, 3u);
    {% endfor %}
    let both = unpack2x16float({{ w }}_narrow(row, rest));
    let factors = vec2u({{ w }}_byte({{ w }}[at], 2u * run), {{ w }}_byte({{ w }}[at], 2u * run + 1u));
    scale = both.x * vec2f(factors % 16u);
    bias = -both.y * vec2f(factors / 16u);

    {% elif kind == "Q3_K" %}
    {% for half in ["early", "late"] %}
    {{ half }} = {{ w }}_field({{ w }}[at + {{ 2 + loop.index0 }}u + run / 4u * 2u], run % 4u * 2u, 3u)
        | ({{ w }}_field({{ w }}[at + {{ loop.index0 }}u], run, 1u) << vec4u(2u));
    {% endfor %}
    // Six bits for each half: a nibble among the first 8 bytes, and two bits among the next 4.
    let nibbles = vec2u({{ w }}_narrow(row, rest + run % 4u * 2u) >> (run / 4u * 4u)) >> vec2u(0u, 8u);
    let tops = vec2u({{ w }}_narrow(row, rest + 8u + run % 2u * 2u) >> (run / 2u * 2u)) >> vec2u(0u, 8u);
    scale = unpack2x16float({{ w }}_narrow(row, rest + 12u)).x * (vec2f(nibbles % 16u + tops % 4u * 16u) - 32.0);
    bias = -4.0 * scale;

    {% elif kind in ["Q4_K", "Q5_K"] %}
    {% for half in ["early", "late"] %}
    {{ half }} = {{ w }}_field({{ w }}[at + {{ wide - 8 + loop.index0 }}u + run / 2u * 2u], run % 2u * 4u, 15u);
    {% if kind == "Q5_K" %}
    {{ half }} |= {{ w }}_field({{ w }}[at + {{ loop.index }}u], run, 1u) << vec4u(4u);
    {% endif %}
    {% endfor %}
    // Six bits each. Those of the last four runs are a nibble, and the two bits that the first four leave.
    let head = {{ w }}[at];
    let bytes = (head.yzw >> vec3u(run % 4u * 8u)) & vec3u(255u);
    let factors = select(bytes.xy % 64u, vec2u(bytes.z % 16u, bytes.z / 16u) + bytes.xy / 64u * 16u, run >= 4u);
    let both = unpack2x16float(head.x) * vec2f(factors);
    scale = both.xx;
    bias = -both.yy;

    {% elif kind == "Q6_K" %}
    {% for half in ["early", "late"] %}
    {{ half }} = {{ w }}_field({{ w }}[at + {{ loop.index0 }}u + run / 4u * 4u + run % 2u * 2u], run % 4u / 2u * 4u, 15u)
        | ({{ w }}_field({{ w }}[at + {{ 8 + loop.index0 }}u + run / 4u * 2u], run % 4u * 2u, 3u) << vec4u(4u));
    {% endfor %}
    let factors = vec2u({{ w }}[at + 12u][run / 2u] >> (run % 2u * 16u)) << vec2u(24u, 16u);
    scale = unpack2x16float({{ w }}_narrow(row, rest)).x * vec2f(bitcast<vec2i>(factors) >> vec2u(24u));
    bias = -32.0 * scale;
    {% endif %}

    return array(
        {% for half, side in [("early", "x"), ("late", "y")] %}
        {% for word in "xyzw" %}
        {{ w }}_levels({{ half }}.{{ word }}) * scale.{{ side }} + bias.{{ side }},
        {% endfor %}
        {% endfor %}
    );
}
{% endif %}
{% endmacro %}
