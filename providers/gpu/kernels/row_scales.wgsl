// For each row, the power of two that brings its largest magnitude to between 2^14 and 2^15, near the top of f16.

fn work(group: u32) {
    let row = p.first_row + group;
    var bits = vec4u();
    for (var unit = lane; unit * 4u * matrix_QUADS < p.inputs; unit += LANES) {
        var values = matrix_unit(matrix_at(row), unit);
        for (var quad = 0u; quad < matrix_QUADS; quad++) {
            let col = 4u * (unit * matrix_QUADS + quad);
            bits = max(bits, bitcast<vec4u>(unpadded(values[quad], col, p.inputs)) & vec4u(0x7fffffffu));
        }
    }
    let exponent = highest(max(max(bits.x, bits.y), max(bits.z, bits.w))) >> 23u;
    if lane == 0u {
        out[out_at(row)] = bitcast<f32>((268u - clamp(exponent, 16u, 254u)) << 23u);
    }
}
