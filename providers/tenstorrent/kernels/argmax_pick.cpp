// Gives each of 32 rows the column of its best share, or no token if the value there is not finite.

struct Args {
  uint32_t bests, shares, rows, ids;
};

constexpr uint32_t kNoToken = ~0u;

void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t pages = room_in(BESTS, 1), result = room_in(RESULT, 1);
  const auto* bests = reinterpret_cast<const volatile Best*>(pages);
  auto* ids = reinterpret_cast<volatile uint32_t*>(result);
  for_each_item([&](uint32_t tile_row) {
    for (uint32_t share = 0; share < args.shares; share++) {
      const uint64_t from = page_at(args.bests, tile_row * args.shares + share, sizeof(Best));
      noc_async_read(from, pages + share * sizeof(Best), sizeof(Best));
    }
    noc_async_read_barrier();
    const uint32_t rows = least(kTile, args.rows - tile_row * kTile);
    for (uint32_t row = 0; row < rows; row++) {
      uint32_t best = 0;
      for (uint32_t share = 1; share < args.shares; share++) {
        if (bests[share].ranks[row] > bests[best].ranks[row]) best = share;
      }
      const uint32_t rank = bests[best].ranks[row];
      const bool is_finite = rank_of(0xFF800000) < rank && rank < rank_of(0x7F800000);
      ids[row] = is_finite ? bests[best].columns[row] : kNoToken;
    }
    // The ids are one page.
    send(ids[rows - 1], result, page_at(args.ids, 0) + tile_row * kTile * sizeof(uint32_t), rows * sizeof(uint32_t));
  });
}
