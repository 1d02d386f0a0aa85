// Attention with a streaming softmax. A workgroup takes one KV head, a tile of the queries that read it (some heads of
// some tokens), and one split of their keys. So each key and value is read once for the whole tile.
//
// The keys pass in chunks of `LANES`. Each lane scores one key, and the lanes then share out the values' features.
// With `p.is_partial` the output holds a result for each split, followed by its highest score and its sum of weights.

// The queries are in fours, so that a vector holds one number for each.
const FOURS = {{ fours }}u;
const QUERIES = 4u * FOURS;
// A query has room for this many quads of features.
const ROOM = {{ room }}u;

// Quad `i` of query `q` is at `i * QUERIES + q`. At the end, the sums take the place of the queries.
var<workgroup> tile: array<vec4f, ROOM * QUERIES>;
// Where each key of the chunk is in the cache.
var<workgroup> places: array<u32, LANES>;
var<workgroup> weights: array<vec4f, LANES * FOURS>;
// For each query, what its sums and an earlier dispatch's result are multiplied by.
var<workgroup> shares: array<vec2f, QUERIES>;

struct Task {
    sequence: u32,
    first_row: u32,
    rows: u32,
    kv_head: u32,
    // Among the heads that read the KV head.
    first_head: u32,
    split: u32,
}

struct Query {
    exists: bool,
    row: u32,
    head: u32,
}

fn query_of(task: Task, index: u32) -> Query {
    let token = index / p.tile_heads;
    let head = task.first_head + index % p.tile_heads;
    let exists = token < task.rows && head < p.sharing;
    return Query(exists, task.first_row + min(token, task.rows - 1u), task.kv_head * p.sharing + head);
}

fn padded_dim() -> u32 {
    return div_ceil(p.head_dim, 8u) * 8u;
}

{% if latent %}
// A slot's key and value are one long key, with padding in the middle. Its first `p.out_dim` features are the value.
fn feature_of(index: u32) -> u32 {
    let within = index % padded_dim();
    return select(NONE, index / padded_dim() * p.head_dim + within, within < p.head_dim);
}

fn query_feature(query: Query, feature: u32) -> f32 {
    let rope_dim = 2u * p.head_dim - p.out_dim;
    if feature < p.out_dim {
        return queries[queries_at(query.row) + query.head * p.out_dim + feature];
    }
    return rope_queries[rope_queries_at(query.row) + query.head * rope_dim + feature - p.out_dim];
}
{% else %}
fn feature_of(index: u32) -> u32 {
    return select(NONE, index, index < p.head_dim);
}

fn query_feature(query: Query, feature: u32) -> f32 {
    return queries[queries_at(query.row) + query.head * p.head_dim + feature];
}
{% endif %}

{% if wide_cache %}
const QUADS_IN_ELEMENT = 1u;

fn cached_quad(place: u32, quad: u32) -> vec4f {
    return bitcast<vec4f>(cache[place + quad]);
}

fn cached_eight(place: u32, eight: u32) -> mat2x4f {
    return mat2x4f(cached_quad(place, 2u * eight), cached_quad(place, 2u * eight + 1u));
}
{% else %}
const QUADS_IN_ELEMENT = 2u;

fn widened(pairs: vec2u) -> vec4f {
    return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
}

fn cached_quad(place: u32, quad: u32) -> vec4f {
    let pairs = cache[place + quad / 2u];
    return widened(select(pairs.xy, pairs.zw, quad % 2u == 1u));
}

fn cached_eight(place: u32, eight: u32) -> mat2x4f {
    let pairs = cache[place + eight];
    return mat2x4f(widened(pairs.xy), widened(pairs.zw));
}
{% endif %}

fn four_queries(quad: u32, four: u32) -> mat4x4f {
    let at = quad * QUERIES + 4u * four;
    return mat4x4f(tile[at], tile[at + 1u], tile[at + 2u], tile[at + 3u]);
}

fn load_queries(task: Task, quads: u32) {
    for (var index = lane; index < quads * QUERIES; index += LANES) {
        let query = query_of(task, index / quads);
        var values = vec4f();
        for (var i = 0u; i < 4u; i++) {
            let feature = feature_of(index % quads * 4u + i);
            if query.exists && feature != NONE {
                values[i] = query_feature(query, feature);
            }
        }
        tile[index % quads * QUERIES + index / quads] = values;
    }
    workgroupBarrier();
}

// Where the key at `position` is, if this dispatch can reach it.
fn place_of(task: Task, position: u32) -> u32 {
    if !blocks_has(task.sequence) {
        return NONE;
    }
    let slot = blocks[blocks_at(task.sequence) + position / {{ block_size }}u] * {{ block_size }}u + position % {{ block_size }}u;
    return select(NONE, cache_at(slot) + task.kv_head * padded_dim() / (2u * QUADS_IN_ELEMENT), cache_has(slot));
}

fn out_start(task: Task, query: Query) -> u32 {
    return out_at(query.row) + (query.head * p.splits + task.split) * (p.out_dim + 2u * p.is_partial);
}

fn share_out(task: Task, query: Query, top: f32, weight: f32) -> vec2f {
    if p.is_partial == 0u {
        return vec2f(1.0 / weight, 0.0);
    }
    // Each piece of the cache has a dispatch of its own, which continues the one before.
    let at = out_start(task, query) + p.out_dim;
    let before = select(vec2f(LOWEST, 0.0), vec2f(out[at], out[at + 1u]), p.sweep > 0u);
    let new_top = max(top, before.x);
    let parts = exp(vec2f(top, before.x) - new_top) * vec2f(1.0, before.y);
    let sum = parts.x * weight + parts.y;
    out[at] = new_top;
    out[at + 1u] = sum;
    return parts / max(sum, 1e-30);
}

fn attend(task: Task) {
    let key_quads = padded_dim() / {{ 2 if latent else 4 }}u;
    let first_value_quad = {{ "0u" if latent else "key_quads" }};
    load_queries(task, key_quads);

    let first_position = positions[positions_at(task.first_row)];
    let oldest = first_position + 1u - min(first_position + 1u, p.window);
    let share = div_ceil(first_position + task.rows - oldest, p.splits * LANES) * LANES;
    let end = min(oldest + (task.split + 1u) * share, first_position + task.rows);

    // Teams of lanes take turns at the values.
    let teams = min(LANES / p.value_quads, 4u);
    let team = lane / p.value_quads;
    let quad = lane % p.value_quads;

    {% for f in range(fours) %}
    let positions_{{ f }} = first_position + min(({{ 4 * f }}u + vec4u(0u, 1u, 2u, 3u)) / p.tile_heads, vec4u(task.rows - 1u));
    var top_{{ f }} = vec4f(LOWEST);
    var weight_{{ f }} = vec4f();
    var sums_{{ f }} = mat4x4f();
    {% if sinks %}
    if task.split == 0u && p.sweep == 0u {
        for (var i = 0u; i < 4u; i++) {
            top_{{ f }}[i] = sinks[min(query_of(task, {{ 4 * f }}u + i).head, p.kv_heads * p.sharing - 1u)];
        }
        weight_{{ f }} = vec4f(f32(lane == 0u));
    }
    {% endif %}
    {% endfor %}

    for (var start = oldest + task.split * share; start < end; start += LANES) {
        let position = start + lane;
        var place = NONE;
        if position < end {
            place = place_of(task, position);
        }
        places[lane] = place;

        {% for f in range(fours) %}
        var scores_{{ f }} = vec4f();
        {% endfor %}
        for (var eight = 0u; place != NONE && 2u * eight < key_quads; eight++) {
            let key = cached_eight(place, eight);
            {% for f in range(fours) %}
            scores_{{ f }} += key[0] * four_queries(2u * eight, {{ f }}u) + key[1] * four_queries(2u * eight + 1u, {{ f }}u);
            {% endfor %}
        }

        {% for f in range(fours) %}
        {
            var scores = scores_{{ f }} * p.scale;
            {% if soft_cap %}
            scores = vec4f({% for i in "xyzw" %}capped(scores.{{ i }}, p.cap), {% endfor %});
            {% endif %}
            let is_seen = vec4(place != NONE) & (vec4u(position) <= positions_{{ f }})
                & (positions_{{ f }} - position < vec4u(p.window));
            let top = max(top_{{ f }}, largest(select(vec4f(LOWEST), scores, is_seen)));
            let fade = exp(top_{{ f }} - top);
            let weight = exp(select(vec4f(LOWEST), scores - top, is_seen));
            weights[lane * FOURS + {{ f }}u] = weight;
            top_{{ f }} = top;
            weight_{{ f }} = weight_{{ f }} * fade + weight;
            sums_{{ f }} = mat4x4f({% for i in range(4) %}sums_{{ f }}[{{ i }}] * fade[{{ i }}], {% endfor %});
        }
        {% endfor %}
        workgroupBarrier();

        for (var key = team; team < teams && key < min(LANES, end - start); key += teams) {
            if places[key] != NONE {
                let value = cached_quad(places[key], first_value_quad + quad);
                {% for f in range(fours) %}
                let w_{{ f }} = weights[key * FOURS + {{ f }}u];
                sums_{{ f }} += mat4x4f(value * w_{{ f }}.x, value * w_{{ f }}.y, value * w_{{ f }}.z, value * w_{{ f }}.w);
                {% endfor %}
            }
        }
        workgroupBarrier();
    }

    {% for f in range(fours) %}
    weight_{{ f }} = totals(weight_{{ f }});
    if lane / 4u == {{ f }}u && query_of(task, lane).exists {
        shares[lane] = share_out(task, query_of(task, lane), top_{{ f }}[lane % 4u], weight_{{ f }}[lane % 4u]);
    }
    {% endfor %}
    for (var turn = 0u; turn < teams; turn++) {
        if turn == team {
            {% for q in range(4 * fours) %}
            tile[quad * QUERIES + {{ q }}u] = sums_{{ q // 4 }}[{{ q % 4 }}] + select(vec4f(), tile[quad * QUERIES + {{ q }}u], turn > 0u);
            {% endfor %}
        }
        workgroupBarrier();
    }

    let features = 4u * p.value_quads;
    for (var index = lane; index < QUERIES * features; index += LANES) {
        let q = index / features;
        let query = query_of(task, q);
        let feature = feature_of(index % features);
        if query.exists && feature < p.out_dim {
            let at = out_start(task, query) + feature;
            var result = tile[index % features / 4u * QUERIES + q][index % 4u] * shares[q].x;
            if p.sweep > 0u {
                result += out[at] * shares[q].y;
            }
            out[at] = result;
        }
    }
    workgroupBarrier();
}

fn work(group: u32) {
    let head_tiles = div_ceil(p.sharing, p.tile_heads);
    let head_tile = group / p.splits % (p.kv_heads * head_tiles);
    var row = p.first_row + group / (p.splits * p.kv_heads * head_tiles) * p.tile_rows;
    let end = min(row + p.tile_rows, p.end_row);
    // The tile's rows may belong to several sequences.
    while row < end {
        let sequence = sequences[sequences_at(row)];
        var rows = 1u;
        while row + rows < end && sequences[sequences_at(row + rows)] == sequence {
            rows++;
        }
        attend(Task(sequence, row, rows, head_tile / head_tiles, head_tile % head_tiles * p.tile_heads, group % p.splits));
        row += rows;
    }
}
