// The RMS norm of the first `tiles` of X, which it removes, times as many tiles of WEIGHT. The padding must be zero.
STEP normalise(uint32_t tiles, uint32_t one_over_size, uint32_t epsilon, uint32_t out) {
  cb_wait_front(X, tiles);
  begin();
  for (uint32_t tile = 0; tile < tiles; tile++) add_elementwise_product(X, tile, X, tile);
  store(SQUARES);

  cb_wait_front(SQUARES, 1);
  begin();
  add_products(SQUARES, 0, ONES, 0, 0, 1, 0);
  cb_pop_front(SQUARES, 1);
  scale(0, one_over_size);
  offset(0, epsilon);
  rsqrt_tile_init(), rsqrt_tile(0);
  store(FACTOR);

  for (uint32_t tile = 0; tile < tiles; tile++) {
    cb_wait_front(WEIGHT, 1);
    begin();
    reconfig_data_format(X, WEIGHT);
    mul_bcast_rows_init_short(X, WEIGHT);
    mul_tiles_bcast_rows(X, WEIGHT, tile, 0, 0);
    cb_pop_front(WEIGHT, 1);
    load(FACTOR, 0, 1);
    multiply(0, 1);
    store(out);
  }
  cb_pop_front(FACTOR, 1);
  cb_pop_front(X, tiles);
}
