// Reads each item's tiles into circular buffers, or as a writer writes them out.

// An item has rounds, and in each of those from `from` to `to` a stream moves `batch` tiles that lie in a row.
struct Stream {
  uint32_t buffer, address, tile_bytes;
  uint32_t first, row_stride, item_stride, round_stride;
  uint32_t batch, from, to;
  uint32_t last_columns;  // How many columns of a row's last tile to keep. A writer clears the others.
};

struct Args {
  uint32_t items_in_a_row, rounds, count;
  Stream streams[3];
};

#ifdef WRITER
void move(const Stream& stream, uint32_t first, bool ends_a_row) {
  cb_wait_front(stream.buffer, stream.batch);
  const uint32_t from = get_read_ptr(stream.buffer);
  if (ends_a_row && stream.last_columns < kTile) {
    auto* last = reinterpret_cast<volatile uint16_t*>(from + (stream.batch - 1) * kTileBytes);
    for (uint32_t row = 0; row < kTile; row++) {
      for (uint32_t column = stream.last_columns; column < kTile; column++) {
        last[(offset_of_row(row) + column / kFace * kFaceBytes) / 2 + column % kFace] = 0;
      }
    }
    // A load of the last store's address returns only when that store has reached L1, where the NoC reads it.
    const uint32_t stored = last[kTile * kTile - 1];
    asm volatile("and x0, x0, %0" ::"r"(stored) : "memory");
  }
  for (uint32_t i = 0; i < stream.batch; i++) {
    const uint64_t to = page_at(stream.address, first + i, stream.tile_bytes);
    noc_async_write(from + i * stream.tile_bytes, to, stream.tile_bytes);
  }
}

void wait() { noc_async_write_barrier(); }

void hand_over(const Stream& stream) { cb_pop_front(stream.buffer, stream.batch); }
#else
void move(const Stream& stream, uint32_t first, bool) {
  const uint32_t to = room_in(stream.buffer, stream.batch);
  for (uint32_t i = 0; i < stream.batch; i++) {
    const uint64_t from = page_at(stream.address, first + i, stream.tile_bytes);
    noc_async_read(from, to + i * stream.tile_bytes, stream.tile_bytes);
  }
}

void wait() { noc_async_read_barrier(); }

void hand_over(const Stream& stream) { cb_push_back(stream.buffer, stream.batch); }
#endif

void kernel_main() {
  const Args& args = arguments<Args>();
  for_each_item([&](uint32_t item) {
    const uint32_t row = item / args.items_in_a_row, column = item % args.items_in_a_row;
    for (uint32_t round = 0; round < args.rounds; round++) {
      const auto for_each_stream = [&](auto work) {
        for (const Stream* stream = args.streams; stream < args.streams + args.count; stream++) {
          if (stream->from <= round && round < stream->to) work(*stream);
        }
      };
      for_each_stream([&](const Stream& stream) {
        const uint32_t start = stream.first + row * stream.row_stride + column * stream.item_stride;
        const bool ends_a_row = column + 1 == args.items_in_a_row && round + 1 == stream.to;
        move(stream, start + (round - stream.from) * stream.round_stride, ends_a_row);
      });
      wait();
      for_each_stream(hand_over);
    }
  });
}
