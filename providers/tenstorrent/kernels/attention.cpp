// Attention by an online softmax, for 32 rows of the query heads that share a KV head.
//
// Each head has a running maximum, a total of its weights and the weighted sums of its values. They wait in MAXIMA,
// TOTALS and SUMS, in the order of the heads: a chunk takes each from the front and puts it at the back. Totals and
// sums stay in f32, and a weight is rounded to bf16 before it joins either.

struct Args {
  uint32_t heads, head_tiles, factor, is_split;
  uint32_t before_cap;  // With SOFT_CAP a score is the tanh of this times the product, and `factor` is the cap.
};

// What a mask adds to the score of a key that is not seen. A row that has seen no key yet gives such keys a weight of
// 1, which its first real maximum then multiplies by 0.
constexpr float kHidden = -0x1p100f;

// Packs `exp((tile - MAXIMUM) * factor)` into WEIGHTS.
STEP weigh(uint32_t buffer, uint32_t tile, uint32_t factor) {
  begin();
  reconfig_data_format(buffer, MAXIMUM);
  sub_bcast_cols_init_short(buffer, MAXIMUM);
  sub_tiles_bcast_cols(buffer, MAXIMUM, tile, 0, 0);
  scale(0, factor);
  exponentiate(0);
  pack(WEIGHTS);
}

void score(const Args& args, uint32_t head, uint32_t blocks) {
  cb_reserve_back(SCORES, CHUNK);
  for (uint32_t block = 0; block < blocks; block++) {
    begin();
#ifndef SOFT_CAP
    load(MASKS, block, 0);
#endif
    add_products(QUERIES, head * args.head_tiles, KEYS, block * args.head_tiles, 1, args.head_tiles, 0, true);
#ifdef SOFT_CAP
    scale(0, args.before_cap), bend(0), load(MASKS, block, 1), add(0, 1);
#endif
    pack(SCORES);
  }
  cb_push_back(SCORES, CHUNK);
}

// Turns SCORES into WEIGHTS: first what the new maximum makes of earlier weights, and then a tile for each block.
void soften(const Args& args, uint32_t blocks) {
  cb_wait_front(SCORES, CHUNK);
  cb_wait_front(MAXIMA, 1);
  begin();
  reconfig_data_format(SCORES, ONES);
  pack_reconfig_data_format(MAXIMUM);
  reduce_init<PoolType::MAX, ReduceDim::REDUCE_ROW>(SCORES, ONES, MAXIMUM);
  for (uint32_t i = 0; i <= blocks; i++) {
    reduce_tile<PoolType::MAX, ReduceDim::REDUCE_ROW>(i ? SCORES : MAXIMA, ONES, i ? i - 1 : 0, 0, 0);
  }
  store(MAXIMUM);
  reduce_uninit(SCORES);

  cb_wait_front(MAXIMUM, 1);
  cb_reserve_back(WEIGHTS, CHUNK + 1);
  weigh(MAXIMA, 0, args.factor);
  for (uint32_t block = 0; block < blocks; block++) weigh(SCORES, block, args.factor);
  cb_push_back(WEIGHTS, CHUNK + 1);
  cb_pop_front(SCORES, CHUNK);
  cb_pop_front(MAXIMA, 1);

  begin();
  reconfig_data_format(ZEROS, MAXIMUM);
  add_bcast_cols_init_short(ZEROS, MAXIMUM);
  add_tiles_bcast_cols(ZEROS, MAXIMUM, 0, 0, 0);
  store(MAXIMA);
  cb_pop_front(MAXIMUM, 1);
}

// Adds the weighted tiles of `terms`, from `first` on and `stride` apart, to the tile at the front of `running`.
STEP accumulate(uint32_t running, bool is_first, uint32_t terms, uint32_t first, uint32_t stride, uint32_t blocks) {
  begin();
  if (!is_first) take(running, 0), load(WEIGHTS, 0, 1), multiply(0, 1);
  add_products(WEIGHTS, 1, terms, first, stride, blocks, 0);
  store(running);
}

// Gives a head's result, and for a split also the logarithm of its share of the softmax.
void finish(const Args& args) {
  for (uint32_t tile = 0; tile < args.head_tiles; tile++) {
    begin(), take(SUMS, 0), load(TOTALS, 0, 1), divide(0, 1), store(OUT);
  }
  cb_wait_front(MAXIMA, 1);
  if (args.is_split) {
    begin(), load(TOTALS, 0, 0), take_logarithm(0), load(MAXIMA, 0, 1), scale(1, args.factor), add(0, 1), store(SHARES);
  }
  cb_pop_front(TOTALS, 1);
  cb_pop_front(MAXIMA, 1);
}

void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t chunk_tiles = CHUNK * args.head_tiles;
  binary_op_init_common(QUERIES, KEYS, OUT);
  store_constant(ONES, 1);
  store_constant(ZEROS, 0);
  for_each_item([&](uint32_t) {
    cb_wait_front(SPLIT, 1);
    const uint32_t count = read_tile_value(SPLIT, 0, 1);
    cb_pop_front(SPLIT, 1);
    cb_wait_front(QUERIES, args.heads * args.head_tiles);
    for (uint32_t head = 0; head < args.heads; head++) store_constant(MAXIMA, kHidden);

    for (uint32_t done = 0; done < count; done += CHUNK) {
      const uint32_t blocks = least(CHUNK, count - done);
      cb_wait_front(KEYS, chunk_tiles);
      cb_wait_front(VALUES, chunk_tiles);
      for (uint32_t head = 0; head < args.heads; head++) {
        score(args, head, blocks);
        soften(args, blocks);
        cb_wait_front(WEIGHTS, CHUNK + 1);
        accumulate(TOTALS, done == 0, ONES, 0, 0, blocks);
        for (uint32_t tile = 0; tile < args.head_tiles; tile++) {
          accumulate(SUMS, done == 0, VALUES, tile, args.head_tiles, blocks);
        }
        cb_pop_front(WEIGHTS, CHUNK + 1);
      }
      cb_pop_front(KEYS, chunk_tiles);
      cb_pop_front(VALUES, chunk_tiles);
      cb_pop_front(MASKS, CHUNK);
    }
    cb_pop_front(QUERIES, args.heads * args.head_tiles);
    for (uint32_t head = 0; head < args.heads; head++) finish(args);
  });
}
