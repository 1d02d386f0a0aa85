// The argmax of each row, in two programs: cores scan their own shares of the columns, and then one picks among those.

// For each of 32 rows: the rank of the best value in a share, and the first column that holds it.
struct Best {
  uint32_t ranks[kTile], columns[kTile];
};

// Orders the bits of an f32 as its value, with the two zeros equal and every NaN on top.
constexpr uint32_t rank_of(uint32_t bits) {
  constexpr uint32_t kSign = 1u << 31, kInfinity = 0x7F800000;
  const uint32_t magnitude = bits & ~kSign;
  return magnitude > kInfinity ? ~0u : bits & kSign ? kSign - magnitude : kSign + magnitude;
}

// Sends bytes that this core has just stored, of which `last` was the last word.
inline void send(const volatile uint32_t& last, uint32_t from, uint64_t to, uint32_t bytes) {
  // A load of the last store's address returns only when that store has reached L1, where the NoC reads it.
  const uint32_t stored = last;
  asm volatile("and x0, x0, %0" ::"r"(stored) : "memory");
  noc_async_write(from, to, bytes);
  noc_async_write_barrier();
}
