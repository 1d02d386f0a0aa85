// One lane for each channel of each sequence, which passes along the tokens.
{% include "recurrent.wgsl" %}

fn work(group: u32) {
    let index = group * LANES + lane;
    let channel = index % p.channels;
    let stretch = stretch_of(index / p.channels);
    if stretch.first_row >= stretch.end_row {
        return;
    }
    {% for tap in range(width) %}
    let weight_{{ tap }} = weight[{{ tap }}u * p.channels + channel];
    {% endfor %}
    {% for tap in range(width - 1) %}
    var input_{{ tap }} = state[stretch.state + {{ tap }}u * p.channels + channel];
    {% endfor %}
    for (var row = stretch.first_row; row < stretch.end_row; row++) {
        let input_{{ width - 1 }} = x[x_at(row) + channel];
        let sum = {% for tap in range(width) %}{{ " + " if tap }}weight_{{ tap }} * input_{{ tap }}{% endfor %};
        out[out_at(row) + channel] = sum{{ " * sigmoid(sum)" if silu }};
        {% for tap in range(width - 1) %}
        input_{{ tap }} = input_{{ tap + 1 }};
        {% endfor %}
    }
    {% for tap in range(width - 1) %}
    state[stretch.state + {{ tap }}u * p.channels + channel] = input_{{ tap }};
    {% endfor %}
}
