// Puts the state that a sequence starts from into the slot that it ends in, by way of a row of `spare`: the two slots
// may lie in different pieces. The rows are sequences.

fn work(group: u32) {
    let cell = own_cell(group, p.cols);
    if cell.row >= p.end_row {
        return;
    }
    let source = slots[slots_at(cell.row)];
    let destination = slots[slots_at(cell.row) + 1u];
    if source == destination {
        return;
    }
    {% if is_back %}
    if state_has(destination) {
        state[state_at(destination) + cell.col] = select(0.0, spare[spare_at(cell.row) + cell.col], source != NONE);
    }
    {% else %}
    if state_has(source) {
        spare[spare_at(cell.row) + cell.col] = state[state_at(source) + cell.col];
    }
    {% endif %}
}
