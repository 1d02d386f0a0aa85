// Rows of a table in any format, with one lane for each unit.

fn work(group: u32) {
    let cell = own_cell(group, div_ceil(p.inputs, 4u * table_QUADS));
    if cell.row >= p.end_row {
        return;
    }
    let row = rows[rows_at(cell.row)];
    if table_has(row) {
        var values = table_unit(table_at(row), cell.col);
        for (var quad = 0u; quad < table_QUADS; quad++) {
            out[out_at(cell.row) + cell.col * table_QUADS + quad] = values[quad];
        }
    }
}
