// What the kernels that move data share. Every tensor is interleaved in DRAM, and a tile of bf16 is four row-major
// faces of 16 × 16.
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t kTile = 32, kFace = 16;
constexpr uint32_t kTileBytes = 2 * kTile * kTile, kFaceBytes = 2 * kFace * kFace, kFaceRowBytes = 2 * kFace;

inline uint64_t page_at(uint32_t address, uint32_t page, uint32_t page_bytes = kTileBytes) {
  return InterleavedAddrGen<true>{address, page_bytes}.get_noc_addr(page);
}

// Where a tile keeps the left half of a row. The right half is one face later.
constexpr uint32_t offset_of_row(uint32_t row) { return row / kFace * 2 * kFaceBytes + row % kFace * kFaceRowBytes; }

// Starts to read `count` tiles in a row, and returns the address after them.
inline uint32_t read_tiles(uint32_t address, uint32_t first, uint32_t count, uint32_t to) {
  for (uint32_t i = 0; i < count; i++, to += kTileBytes) noc_async_read(page_at(address, first + i), to, kTileBytes);
  return to;
}

inline uint32_t room_in(uint32_t buffer, uint32_t tiles) {
  cb_reserve_back(buffer, tiles);
  return get_write_ptr(buffer);
}

// Reads one page of a table of numbers into the next free tile of `buffer`.
template <class Record>
const volatile Record* read_page(uint32_t address, uint32_t page, uint32_t page_bytes, uint32_t buffer) {
  const uint32_t to = room_in(buffer, 1);
  noc_async_read(page_at(address, page, page_bytes), to, page_bytes);
  noc_async_read_barrier();
  return reinterpret_cast<const volatile Record*>(to);
}
