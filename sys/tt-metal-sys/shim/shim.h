// A C interface to the TT-NN calls that opsel makes.
//
// No exception leaves it: a call that fails returns null or false, and tt_last_error says why. One device is open at a
// time, and it and its tensors are used from one thread. Every tensor has four dimensions.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tt_device tt_device;
typedef struct tt_tensor tt_tensor;

typedef enum tt_format {
  TT_BF16_TILES,
  TT_BF16_ROWS,
  TT_UINT32_ROWS,
  TT_INT32_ROWS,
} tt_format;

typedef struct tt_shape {
  uint32_t dims[4];
} tt_shape;

typedef struct tt_chip_info {
  const char* architecture;  // Static.
  uint32_t grid_x, grid_y;
  uint64_t dram_bytes;
} tt_chip_info;

// The message of this thread's last failure, valid until its next.
const char* tt_last_error(void);

bool tt_count_devices(size_t* count);
// From here to tt_close, and again as the process exits, descriptor 1 points at stderr: TT-Metal logs to stdout.
tt_device* tt_open(int index);
// Frees the memory of every tensor. Their handles stay valid, and calls on them fail. It must come before exit.
bool tt_close(tt_device* device);
// Closes the device if it is open, and frees the handle. Its tensors must have been freed.
void tt_free_device(tt_device* device);
bool tt_describe(tt_device* device, tt_chip_info* info);
bool tt_count_programs(tt_device* device, size_t* count);
bool tt_synchronize(tt_device* device);

// A tensor in DRAM, with undefined contents.
tt_tensor* tt_allocate(tt_device* device, tt_format format, tt_shape shape);
void tt_free_tensor(tt_tensor* tensor);
bool tt_count_bytes(const tt_tensor* tensor, size_t* count);
// These copy all of a tensor's bytes, as the device stores them, and return when the copy is done.
bool tt_write(const tt_tensor* tensor, const void* bytes, size_t count);
bool tt_read(const tt_tensor* tensor, void* bytes, size_t count);
// The same tiles in the same order, under another shape. Nothing runs.
tt_tensor* tt_view(const tt_tensor* x, tt_shape shape);

tt_tensor* tt_untilize(const tt_tensor* x);
tt_tensor* tt_slice_rows(const tt_tensor* x, uint32_t start, uint32_t end);
tt_tensor* tt_concat_rows(const tt_tensor* const* parts, size_t count);
// The rows `ids` of a row-major table, as tiles.
tt_tensor* tt_embedding(const tt_tensor* ids, const tt_tensor* table);
tt_tensor* tt_add(const tt_tensor* a, const tt_tensor* b);
tt_tensor* tt_silu_and_mul(const tt_tensor* gate, const tt_tensor* up);
tt_tensor* tt_matmul(const tt_tensor* a, const tt_tensor* b);
tt_tensor* tt_rms_norm(const tt_tensor* x, const tt_tensor* weight, float epsilon);
tt_tensor* tt_rotary_embedding(const tt_tensor* x, const tt_tensor* cos, const tt_tensor* sin);
tt_tensor* tt_argmax(const tt_tensor* x);

// Copies each 32 rows of x to the page of `cache`, [pages, 1, 32, width], that `pages` names.
bool tt_fill_pages(const tt_tensor* cache, const tt_tensor* x, const tt_tensor* pages);
// Copies each row of x, [1, n, 1, width], to the row of `cache`, [1, 1, rows, width], that `rows` names; -1 skips one.
bool tt_update_rows(const tt_tensor* cache, const tt_tensor* x, const tt_tensor* rows);
// Attention of queries, [1, heads, 32, d], over pools of [pages, 1, 32, d]. Row h of `pages` lists the pages that head
// h reads, and `mask`, [1, 1, 32, their keys], is added to the scores of every head.
tt_tensor* tt_paged_attention(const tt_tensor* queries, const tt_tensor* keys, const tt_tensor* values,
                              const tt_tensor* pages, const tt_tensor* mask, float scale);

#ifdef __cplusplus
}
#endif
