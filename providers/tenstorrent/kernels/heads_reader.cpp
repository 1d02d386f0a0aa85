void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t unit = args.unit;
  if (args.turn) {
    read_tiles(args.turn, 0, unit * unit, room_in(TURN, unit * unit));
    noc_async_read_barrier();
    cb_push_back(TURN, unit * unit);
  }
  for_each_unit(args, [&](const Part& part, uint32_t row, uint32_t column, uint32_t tiles) {
    read_tiles(part.source, part.first + row * part.stride + column, tiles, room_in(X, unit));
    if (part.weight) read_tiles(part.weight, 0, unit, room_in(WEIGHT, unit));
    if (part.rotates) read_tiles(args.angles, row * 2 * unit, 2 * unit, room_in(ANGLES, 2 * unit));
    noc_async_read_barrier();
    cb_push_back(X, unit);
    if (part.weight) cb_push_back(WEIGHT, unit);
    if (part.rotates) cb_push_back(ANGLES, 2 * unit);
  });
}
