// What the kernels that compute share. They work in f32, in the four tiles of the destination register: `begin`
// clears those, and `pack` or `store` ends the work by sending the first to a circular buffer.
//
// Each step sets up the units that it uses, so steps may follow each other in any order.
#include "api/compute/bcast.h"
#include "api/compute/binary_max_min.h"
#include "api/compute/compute_kernel_api.h"
#include "api/compute/eltwise_binary.h"
#include "api/compute/eltwise_binary_sfpu.h"
#include "api/compute/eltwise_unary/binop_with_scalar.h"
#include "api/compute/eltwise_unary/exp.h"
#include "api/compute/eltwise_unary/fill.h"
#include "api/compute/eltwise_unary/gelu.h"
#include "api/compute/eltwise_unary/relu.h"
#include "api/compute/eltwise_unary/rsqrt.h"
#include "api/compute/matmul.h"
#include "api/compute/reduce.h"
#include "api/compute/tile_move_copy.h"

// Compiled once however often it is called, which keeps kernels small and quick to build.
#define STEP [[maybe_unused, gnu::noinline]] static void

inline void begin() { tile_regs_acquire(); }

// Fills the next tile of room that the caller has reserved.
STEP pack(uint32_t buffer) {
  tile_regs_commit();
  tile_regs_wait();
  pack_reconfig_data_format(buffer);
  pack_tile(0, buffer);
  tile_regs_release();
}

STEP store(uint32_t buffer) {
  cb_reserve_back(buffer, 1);
  pack(buffer);
  cb_push_back(buffer, 1);
}

STEP load(uint32_t buffer, uint32_t tile, uint32_t slot) {
  cb_wait_front(buffer, tile + 1);
  reconfig_data_format_srca(buffer);
  copy_tile_to_dst_init_short(buffer);
  copy_tile(buffer, tile, slot);
}

// Loads the first tile of a buffer, and removes it.
STEP take(uint32_t buffer, uint32_t slot) {
  load(buffer, 0, slot);
  cb_pop_front(buffer, 1);
}

STEP store_constant(uint32_t buffer, float value) {
  begin();
  fill_tile_init();
  fill_tile(0, value);
  store(buffer);
  cb_wait_front(buffer, 1);
}

// Adds to a slot the products of `count` tiles of `a`, from `i` on, with tiles of `b` from `j` on and `stride` apart.
STEP add_products(uint32_t a, uint32_t i, uint32_t b, uint32_t j, uint32_t stride, uint32_t count, uint32_t slot,
                  bool transposes_b = false) {
  reconfig_data_format(b, a);
  matmul_init(a, b, transposes_b);
  for (uint32_t k = 0; k < count; k++) matmul_tiles(a, b, i + k, j + k * stride, slot);
}

// Adds to slot 0 the product of two tiles, element by element.
STEP add_elementwise_product(uint32_t a, uint32_t i, uint32_t b, uint32_t j) {
  reconfig_data_format(a, b);
  mul_tiles_init(a, b);
  mul_tiles(a, b, i, j, 0);
}

// Each of these leaves its result in the slot that it names first. Numbers come as the bits of an f32.
STEP add(uint32_t slot, uint32_t other) { add_binary_tile_init(), add_binary_tile(slot, other, slot); }
STEP subtract(uint32_t slot, uint32_t other) { sub_binary_tile_init(), sub_binary_tile(slot, other, slot); }
STEP multiply(uint32_t slot, uint32_t other) { mul_binary_tile_init(), mul_binary_tile(slot, other, slot); }
STEP divide(uint32_t slot, uint32_t other) { div_binary_tile_init(), div_binary_tile(slot, other, slot); }
STEP scale(uint32_t slot, uint32_t factor) { binop_with_scalar_tile_init(), mul_unary_tile(slot, factor); }
STEP offset(uint32_t slot, uint32_t term) { binop_with_scalar_tile_init(), add_unary_tile(slot, term); }
STEP exponentiate(uint32_t slot) { exp_tile_init(), exp_tile(slot); }
STEP take_logarithm(uint32_t slot) { log_tile_init(), log_tile(slot); }
STEP bend(uint32_t slot) { tanh_tile_init(), tanh_tile(slot); }
STEP gate(uint32_t slot, uint32_t other) { sigmoid_tile_init(), sigmoid_tile(other), multiply(slot, other); }
