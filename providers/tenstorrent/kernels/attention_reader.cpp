// Reads an item's queries, and then each chunk of its blocks once for all its heads. It makes their masks itself.

struct Args {
  uint32_t queries, first, stride;  // Their address, and in tiles their first column and the length of a row there.
  uint32_t keys, values, pool_stride, plan;
  uint32_t splits, items_in_a_row, items_for_a_kv_head;
  uint32_t heads, head_tiles;
};

// The plan's first pages each start with one of these. A page after them lists the blocks of one chunk.
struct Split {
  uint32_t first_page, blocks;
};

// Row `r`, if it is from `first_row` to before `end_row`, sees the block's keys from `r + oldest` to `r + newest`.
struct Block {
  uint32_t block;
  uint16_t first_row, end_row;
  int32_t oldest, newest;
};

constexpr uint32_t kPageBytes = CHUNK * sizeof(Block);

// A bit for each of the first `count` keys of a block.
constexpr uint32_t first_keys(int32_t count) { return count <= 0 ? 0 : count >= 32 ? ~0u : (1u << count) - 1; }

void write_mask(const volatile Block& block, uint32_t to) {
  constexpr uint32_t kHidden = 0xF180;  // -2¹⁰⁰ in bf16.
  static const uint32_t pairs[] = {kHidden << 16 | kHidden, kHidden << 16, kHidden, 0};
  const int32_t first_row = block.first_row, end_row = block.end_row, oldest = block.oldest, newest = block.newest;
  for (int32_t row = 0; row < int32_t{kTile}; row++) {
    const bool is_its_row = first_row <= row && row < end_row;
    const uint32_t seen = is_its_row ? first_keys(row + newest + 1) & ~first_keys(row + oldest) : 0;
    auto* left = reinterpret_cast<volatile uint32_t*>(to + offset_of_row(row));
#pragma GCC unroll 8
    for (uint32_t pair = 0; pair < kFace / 2; pair++) {
      left[pair] = pairs[seen >> 2 * pair & 3];
      left[kFaceBytes / 4 + pair] = pairs[seen >> (kFace + 2 * pair) & 3];
    }
  }
}

void kernel_main() {
  const Args& args = arguments<Args>();
  const uint32_t query_tiles = args.heads * args.head_tiles, chunk_tiles = CHUNK * args.head_tiles;
  for_each_item([&](uint32_t item) {
    const uint32_t split = item / args.items_in_a_row, column = item % args.items_in_a_row;
    const uint32_t first_query = args.first + split / args.splits * args.stride + column * query_tiles;
    read_tiles(args.queries, first_query, query_tiles, room_in(QUERIES, query_tiles));
    const volatile Split* header = read_page<Split>(args.plan, split, kPageBytes, SPLIT);
    const uint32_t first_page = header->first_page, count = header->blocks;
    cb_push_back(SPLIT, 1);
    cb_push_back(QUERIES, query_tiles);

    for (uint32_t done = 0; done < count; done += CHUNK) {
      const volatile Block* blocks = read_page<Block>(args.plan, first_page + done / CHUNK, kPageBytes, BLOCKS);
      uint32_t keys = room_in(KEYS, chunk_tiles), values = room_in(VALUES, chunk_tiles);
      const uint32_t masks = room_in(MASKS, CHUNK);
      for (uint32_t i = 0; i < least(CHUNK, count - done); i++) {
        const uint32_t first = blocks[i].block * args.pool_stride + column / args.items_for_a_kv_head * args.head_tiles;
        keys = read_tiles(args.keys, first, args.head_tiles, keys);
        values = read_tiles(args.values, first, args.head_tiles, values);
        write_mask(blocks[i], masks + i * kTileBytes);
      }
      noc_async_read_barrier();
      cb_push_back(KEYS, chunk_tiles);
      cb_push_back(VALUES, chunk_tiles);
      cb_push_back(MASKS, CHUNK);
    }
  });
}
