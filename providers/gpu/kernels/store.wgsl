// Writes keys and values to their slots, with one workgroup for each head of each token. With `rotates` it first turns
// the keys, and further workgroups turn the queries. With `joins` the key and the value are the halves of two tensors
// side by side.
//
// A slot holds each KV head's key and then its value, both padded with zeros to a multiple of 8 features.

fn put(slot: u32, index: u32, pair: vec2f) {
    {% if wide_cache %}
    cache[cache_at(slot) + index] = bitcast<u32>(pair.x);
    cache[cache_at(slot) + index + 1u] = bitcast<u32>(pair.y);
    {% else %}
    // Packing cuts toward zero on AMD's GPUs and in HLSL, and is undefined past 65,504. So this first rounds to the
    // nearest f16 in range, and leaves a NaN as it is.
    let bits = bitcast<vec2u>(pair);
    let size = bits & vec2u(0x7fffffffu);
    let nearest = min((size + 0xfffu + (size >> vec2u(13u)) % 2u) & vec2u(~0x1fffu), vec2u(0x477fe000u));
    let rounded = select(bits - size + nearest, bits, size > vec2u(0x7f800000u));
    cache[cache_at(slot) + index / 2u] = pack2x16float(bitcast<vec2f>(rounded));
    {% endif %}
}

{% if rotates %}
// The heads of the queries follow those of the keys.
fn stored(row: u32, head: u32, i: u32) -> f32 {
    if head < p.kv_heads {
        return keys[keys_at(row) + head * p.head_dim + i];
    }
    return queries[queries_at(row) + (head - p.kv_heads) * p.head_dim + i];
}

fn weighted(row: u32, head: u32, i: u32) -> f32 {
    return stored(row, head, i){{ " * select(query_norm[i], key_norm[i], head < p.kv_heads)" if norms }};
}

var<private> angles: u32;
var<private> deviation: f32;

fn key(row: u32, head: u32, i: u32) -> f32 {
    let half = p.head_dim / 2u;
    let pair = table_at(angles) + i % half;
    let partner = weighted(row, head, (i + half) % p.head_dim);
    return (weighted(row, head, i) * table[pair] + select(partner, -partner, i < half) * table[pair + half]) / deviation;
}
{% elif joins %}
fn key(row: u32, head: u32, i: u32) -> f32 {
    if i < p.rank {
        return keys[keys_at(row) + i];
    }
    return values[values_at(row) + i - p.rank];
}
{% else %}
fn key(row: u32, head: u32, i: u32) -> f32 {
    return keys[keys_at(row) + head * p.head_dim + i];
}
{% endif %}

fn key_and_value(row: u32, head: u32, i: u32) -> vec2f {
    if i >= p.head_dim {
        return vec2f();
    }
    {% if joins %}
    return vec2f(key(row, head, i), key(row, head, p.head_dim + i));
    {% else %}
    return vec2f(key(row, head, i), values[values_at(row) + head * p.head_dim + i]);
    {% endif %}
}

fn work(group: u32) {
    let row = p.first_row + group / p.heads;
    let head = group % p.heads;

    {% if rotates %}
    deviation = 1.0;
    {% if norms %}
    var squares = 0.0;
    for (var i = lane; i < p.head_dim; i += LANES) {
        squares += stored(row, head, i) * stored(row, head, i);
    }
    deviation = sqrt(total(squares) / f32(p.head_dim) + p.epsilon);
    {% endif %}
    angles = {{ "positions[positions_at(row)]" if by_position else "row" }};
    if !table_has(angles) {
        return;
    }
    if head >= p.kv_heads {
        for (var i = lane; i < p.head_dim; i += LANES) {
            out[out_at(row) + (head - p.kv_heads) * p.head_dim + i] = key(row, head, i);
        }
        return;
    }
    {% endif %}

    let slot = slots[slots_at(row)];
    let padded = div_ceil(p.head_dim, 8u) * 8u;
    for (var i = 2u * lane; i < padded && cache_has(slot); i += 2u * LANES) {
        let pairs = transpose(mat2x2f(key_and_value(row, head, i), key_and_value(row, head, i + 1u)));
        put(slot, 2u * head * padded + i, pairs[0]);
        put(slot, (2u * head + 1u) * padded + i, pairs[1]);
    }
}
