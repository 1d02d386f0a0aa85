// One workgroup for each token. An expert's place among the chosen is the number of experts that come before it.

// With `groups`, whether each run of experts may be chosen from, and what it scores.
var<workgroup> is_kept: array<u32, LANES>;
var<workgroup> run_keys: array<u32, LANES>;

fn score(row: u32, expert: u32) -> f32 {
    let logit = logits[logits_at(row) + expert];
    return {{ "sigmoid(logit) + bias[expert]" if sigmoid_bias else "logit" }};
}

// Lanes compare what one of them has computed, so that they agree on an order whatever the rounding.
var<workgroup> keys: array<u32, {{ room }}u>;

fn work(group: u32) {
    let row = p.first_row + group;
    {% if groups %}
    let run_len = p.experts / p.runs;
    if lane < p.runs {
        var best = vec2f(LOWEST);
        for (var i = 0u; i < run_len; i++) {
            let value = score(row, lane * run_len + i);
            best = vec2f(max(best.x, value), max(best.y, min(best.x, value)));
        }
        run_keys[lane] = sort_key(best.x + best.y);
    }
    workgroupBarrier();
    if lane < p.runs {
        var place = 0u;
        for (var rival = 0u; rival < p.runs; rival++) {
            place += u32(run_keys[rival] > run_keys[lane] || (run_keys[rival] == run_keys[lane] && rival < lane));
        }
        is_kept[lane] = u32(place < p.kept);
    }
    workgroupBarrier();
    {% endif %}

    for (var expert = lane; expert < p.experts; expert += LANES) {
        keys[expert] = max(sort_key(score(row, expert)), 1u){{ " * is_kept[expert / run_len]" if groups }};
    }
    workgroupBarrier();
    for (var expert = lane; expert < p.experts; expert += LANES) {
        let key = keys[expert];
        var place = 0u;
        for (var rival = 0u; rival < p.experts; rival++) {
            place += u32(keys[rival] > key || (keys[rival] == key && rival < expert));
        }
        if place < p.chosen {
            out[out_at(row) + place] = expert;
        }
    }
}
