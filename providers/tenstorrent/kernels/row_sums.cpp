// Each element of OUT is the sum of its row of A.

struct Args {
  uint32_t tiles;
};

void kernel_main() {
  const uint32_t tiles = arguments<Args>().tiles;
  binary_op_init_common(A, A, OUT);
  store_constant(ONES, 1);
  for_each_item([&](uint32_t) {
    begin();
    for (uint32_t tile = 0; tile < tiles; tile++) {
      cb_wait_front(A, 1);
      add_products(A, 0, ONES, 0, 0, 1, 0);
      cb_pop_front(A, 1);
    }
    store(SUMS);
    for (uint32_t tile = 0; tile < tiles; tile++) begin(), load(SUMS, 0, 0), store(OUT);
    cb_pop_front(SUMS, 1);
  });
}
