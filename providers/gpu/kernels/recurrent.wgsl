// What the kernels with a state share. They update it in place, and a row of `state` is a slot.

struct Stretch {
    first_row: u32,
    end_row: u32,
    // Where its state starts.
    state: u32,
}

// The rows of a sequence that this dispatch covers. Later dispatches continue with its later rows.
fn stretch_of(sequence: u32) -> Stretch {
    if !slots_has(sequence) || !spans_has(sequence) {
        return Stretch();
    }
    let slot = slots[slots_at(sequence) + 1u];
    if !state_has(slot) {
        return Stretch();
    }
    let at = spans_at(sequence);
    return Stretch(max(spans[at], p.first_row), min(spans[at + 1u], p.end_row), state_at(slot));
}
