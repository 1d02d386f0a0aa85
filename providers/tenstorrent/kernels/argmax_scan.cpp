// Finds the best of each of 32 rows within one share of the columns. ELEMENT is as wide as the logits.

struct Args {
  uint32_t logits, first, stride;  // Their address, and in tiles their first column and the length of a row there.
  uint32_t rows, columns, shares, share_tiles, batch;
  uint32_t bests;
};

constexpr uint32_t kBytes = sizeof(ELEMENT) * kTile * kTile;

// Takes in the columns from `start` on, which lie in these tiles, up to `end`.
void scan(const volatile ELEMENT* tiles, uint32_t rows, uint32_t start, uint32_t end, volatile Best& best) {
  for (uint32_t row = 0; row < rows; row++) {
    const volatile ELEMENT* values = tiles + offset_of_row(row) / 2;
    uint32_t top = best.ranks[row], top_column = best.columns[row];
    for (uint32_t i = 0; i < end - start; i++) {
      const uint32_t bits = values[i / kTile * kTile * kTile + i % kTile / kFace * kFace * kFace + i % kFace];
      const uint32_t rank = rank_of(bits << (32 - 8 * sizeof(ELEMENT)));
      if (rank > top) top = rank, top_column = start + i;
    }
    best.ranks[row] = top, best.columns[row] = top_column;
  }
}

void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t tiles = room_in(TILES, 1), result = room_in(RESULT, 1);
  volatile Best& best = *reinterpret_cast<volatile Best*>(result);
  for_each_item([&](uint32_t item) {
    const uint32_t tile_row = item / args.shares, rows = least(kTile, args.rows - tile_row * kTile);
    const uint32_t first = item % args.shares * args.share_tiles * kTile;
    const uint32_t last = least(first + args.share_tiles * kTile, args.columns);
    for (uint32_t row = 0; row < rows; row++) best.ranks[row] = 0, best.columns[row] = 0;
    for (uint32_t start = first; start < last; start += args.batch * kTile) {
      const uint32_t end = least(start + args.batch * kTile, last);
      const uint32_t page = args.first + tile_row * args.stride + start / kTile;
      for (uint32_t i = 0; i * kTile < end - start; i++) {
        noc_async_read(page_at(args.logits, page + i, kBytes), tiles + i * kBytes, kBytes);
      }
      noc_async_read_barrier();
      scan(reinterpret_cast<const volatile ELEMENT*>(tiles), rows, start, end, best);
    }
    send(best.columns[rows - 1], result, page_at(args.bests, item, sizeof(Best)), sizeof(Best));
  });
}
