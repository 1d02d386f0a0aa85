// OUT is the norm of X. With ADDED, X is first made as A + B, and goes out too.

struct Args {
  uint32_t tiles, one_over_size, epsilon;
};

void kernel_main() {
  const Args& args = arguments<Args>();
  binary_op_init_common(X, X, OUT);
  store_constant(ONES, 1);
  for_each_item([&](uint32_t) {
#ifdef HAS_ADDED
    for (uint32_t tile = 0; tile < args.tiles; tile++) {
      begin(), take(A, 0), take(B, 1), add(0, 1), store(X);
      begin(), load(X, tile, 0), store(ADDED);
    }
#endif
    normalise(args.tiles, args.one_over_size, args.epsilon, OUT);
  });
}
