// What the three kernels that norm, rotate and store heads share. An item is one unit of 32 rows: the fewest tiles
// that hold whole heads.

// Queries, keys or values.
struct Part {
  uint32_t source, first, stride;  // Its address, and in tiles its first column and the length of a row there.
  uint32_t tiles;                  // Its width.
  uint32_t weight, epsilon;        // The address of its norm's weight, or 0.
  uint32_t rotates;
  uint32_t target, is_pool;  // The address of a matrix of its own width, or of a pool.
};

struct Args {
  uint32_t unit, units_in_a_row, one_over_head_dim;
  uint32_t angles;  // A unit of cosines and a unit of sines for each row.
  uint32_t turn;    // The matrix that gives each feature its partner, with the sign; or 0 when nothing rotates.
  uint32_t slots;   // A page of 32 for each 32 rows.
  Part parts[3];
};

// Calls `work` with each item's part, row of tiles, first column and width. A part's last unit may be cut short.
template <class Work>
void for_each_unit(const Args& args, Work work) {
  for_each_item([&](uint32_t item) {
    const Part* part = args.parts;
    uint32_t column = item % args.units_in_a_row * args.unit;
    for (; column >= part->tiles; part++) column -= (part->tiles + args.unit - 1) / args.unit * args.unit;
    work(*part, item / args.units_in_a_row, column, least(args.unit, part->tiles - column));
  });
}
