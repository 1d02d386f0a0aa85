// Joins the PARTS of a head's attention, each weighted by its share of the softmax. SHARES has their logarithms.

struct Args {
  uint32_t splits, head_tiles;
};

void kernel_main() {
  const uint32_t splits = arguments<Args>().splits, head_tiles = arguments<Args>().head_tiles;
  binary_op_init_common(PARTS, PARTS, OUT);
  for_each_item([&](uint32_t) {
    // The logarithm of the whole, with the largest share taken out so that nothing overflows.
    begin();
    load(SHARES, 0, 0);
    for (uint32_t split = 1; split < splits; split++) {
      load(SHARES, split, 1), binary_max_tile_init(), binary_max_tile(0, 1, 0);
    }
    fill_tile_init(), fill_tile(2, 0);
    for (uint32_t split = 0; split < splits; split++) load(SHARES, split, 1), subtract(1, 0), exponentiate(1), add(2, 1);
    take_logarithm(2), add(0, 2), store(WHOLE);

    for (uint32_t split = 0; split < splits; split++) {
      begin(), take(SHARES, 0), load(WHOLE, 0, 1), subtract(0, 1), exponentiate(0), store(WEIGHTS);
    }
    cb_pop_front(WHOLE, 1);

    cb_wait_front(WEIGHTS, splits);
    cb_wait_front(PARTS, splits * head_tiles);
    for (uint32_t tile = 0; tile < head_tiles; tile++) {
      begin();
      for (uint32_t split = 0; split < splits; split++) {
        add_elementwise_product(PARTS, split * head_tiles + tile, WEIGHTS, split);
      }
      store(OUT);
    }
    cb_pop_front(WEIGHTS, splits);
    cb_pop_front(PARTS, splits * head_tiles);
  });
}
