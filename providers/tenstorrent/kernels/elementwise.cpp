// OUT = FUNCTION(A), and then COMBINE with B if the host defines one. With SPREAD, B is one row or one column
// for all.

struct Args {
  uint32_t tiles, number, reciprocal;
};

void kernel_main() {
  [[maybe_unused]] const uint32_t tiles = arguments<Args>().tiles, number = arguments<Args>().number,
                                  reciprocal = arguments<Args>().reciprocal;
  binary_op_init_common(A, A, OUT);
#ifdef SPREAD
  store_constant(ZEROS, 0);
#endif
  for_each_item([&](uint32_t) {
    for (uint32_t tile = 0; tile < tiles; tile++) {
      begin();
      take(A, 0);
      FUNCTION;
#ifdef COMBINE
#ifdef SPREAD
      cb_wait_front(B, 1);
      reconfig_data_format(ZEROS, B);
      SPREAD == BroadcastType::ROW ? add_bcast_rows_init_short(ZEROS, B) : add_bcast_cols_init_short(ZEROS, B);
      add_tiles_bcast<SPREAD>(ZEROS, B, 0, 0, 1);
      cb_pop_front(B, 1);
#else
      take(B, 1);
#endif
      COMBINE(0, 1);
#endif
      store(OUT);
    }
  });
}
