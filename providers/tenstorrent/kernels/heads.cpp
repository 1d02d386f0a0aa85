// OUT = x * cos + (x · TURN) * sin, where x is X or its norm; or x alone for a part that does not rotate.

void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t unit = args.unit;
  binary_op_init_common(X, X, OUT);
  store_constant(ONES, 1);
  if (args.turn) cb_wait_front(TURN, unit * unit);
  for_each_unit(args, [&](const Part& part, uint32_t, uint32_t, uint32_t tiles) {
    if (part.weight) normalise(unit, args.one_over_head_dim, part.epsilon, NORMED);
    const uint32_t x = part.weight ? NORMED : X;
    cb_wait_front(x, unit);
    if (part.rotates) cb_wait_front(ANGLES, 2 * unit);
    cb_reserve_back(OUT, unit);
    for (uint32_t tile = 0; tile < tiles; tile++) {
      begin();
      if (part.rotates) {
        add_elementwise_product(x, tile, ANGLES, tile);
        add_products(x, 0, TURN, tile, unit, tiles, 1);
        load(ANGLES, unit + tile, 2);
        multiply(1, 2);
        add(0, 1);
      } else {
        load(x, tile, 0);
      }
      pack(OUT);
    }
    cb_push_back(OUT, unit);
    if (part.rotates) cb_pop_front(ANGLES, 2 * unit);
    cb_pop_front(x, unit);
  });
}
