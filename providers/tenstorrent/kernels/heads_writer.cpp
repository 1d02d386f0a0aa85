// The slot of a row past the step's last.
constexpr uint32_t kNoSlot = ~0u;

// Writes each row of `tiles` tiles to its slot, and nothing else: other cores write other rows of the same tiles.
void scatter(const Part& part, uint32_t column, uint32_t tiles, uint32_t from, const volatile uint32_t* slots) {
  for (uint32_t row = 0, run; row < kTile && slots[row] != kNoSlot; row += run) {
    const uint32_t slot = slots[row], longest = kFace - (row % kFace > slot % kFace ? row : slot) % kFace;
    for (run = 1; run < longest && slots[row + run] == slot + run;) run++;
    for (uint32_t tile = 0; tile < tiles; tile++) {
      const uint32_t left = from + tile * kTileBytes + offset_of_row(row);
      const uint64_t to = page_at(part.target, slot / kTile * part.tiles + column + tile) + offset_of_row(slot % kTile);
      noc_async_write(left, to, run * kFaceRowBytes);
      noc_async_write(left + kFaceBytes, to + kFaceBytes, run * kFaceRowBytes);
    }
  }
}

void kernel_main() {
  const Args& args = arguments<Args>();
  for_each_unit(args, [&](const Part& part, uint32_t row, uint32_t column, uint32_t tiles) {
    cb_wait_front(OUT, args.unit);
    const uint32_t from = get_read_ptr(OUT);
    if (part.is_pool) {
      scatter(part, column, tiles, from, read_page<uint32_t>(args.slots, row, kTile * sizeof(uint32_t), SLOTS));
    } else {
      for (uint32_t tile = 0; tile < tiles; tile++) {
        noc_async_write(from + tile * kTileBytes, page_at(part.target, row * part.tiles + column + tile), kTileBytes);
      }
    }
    noc_async_write_barrier();
    cb_pop_front(OUT, args.unit);
  });
}
