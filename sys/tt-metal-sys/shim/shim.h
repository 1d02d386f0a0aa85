// A C interface to the TT-NN and TT-Metalium calls that opsel makes.
//
// No exception leaves it: a call that fails returns null or false, and tt_last_error says why. One device is open at a
// time, and it and all that it made are used from one thread. Every tensor is a matrix, interleaved in DRAM.
//
// It includes no header, since a libclang that was installed alone has none.
#pragma once

#ifdef __cplusplus
extern "C" {
typedef bool tt_bool;
#else
typedef _Bool tt_bool;
#endif

typedef __SIZE_TYPE__ size_t;
typedef __UINT32_TYPE__ uint32_t;

typedef struct tt_device tt_device;
typedef struct tt_tensor tt_tensor;
typedef struct tt_program tt_program;

typedef enum tt_format {
  TT_BF16_TILES,
  TT_BFP8_TILES,
  TT_F32_TILES,
  TT_BF16_ROWS,
  TT_UINT32_ROWS,
} tt_format;

typedef struct tt_chip_info {
  const char* architecture;  // Static.
  size_t grid_x, grid_y;
  size_t dram_bytes;  // What tensors may take.
} tt_chip_info;

// The message of this thread's last failure, valid until its next.
const char* tt_last_error(void);

tt_bool tt_count_devices(size_t* count);
// From here to tt_close, and again as the process exits, descriptor 1 points at stderr: TT-Metal logs to stdout.
tt_device* tt_open(int index, size_t trace_bytes);
// Frees the memory of every tensor, program and trace. Their handles stay valid, and calls on them fail. It must come
// before exit.
tt_bool tt_close(tt_device* device);
// Closes the device if it is open, and frees the handle and its programs. Its tensors must have been freed.
void tt_free_device(tt_device* device);
tt_bool tt_describe(tt_device* device, tt_chip_info* info);
// The programs that have been built, TT-NN's and tt_build's.
tt_bool tt_count_programs(tt_device* device, size_t* count);
// A number that grows by one with each program that is launched, or captured in a trace.
size_t tt_count_launches(void);
tt_bool tt_synchronize(tt_device* device);

// A tensor with undefined contents.
tt_tensor* tt_allocate(tt_device* device, tt_format format, uint32_t rows, uint32_t cols);
void tt_free_tensor(tt_tensor* tensor);
tt_bool tt_address(const tt_tensor* tensor, uint32_t* address);
// These copy all of a tensor's bytes, as the device stores them, in the order of all other work. Each is done with
// `bytes` when it returns.
tt_bool tt_write(const tt_tensor* tensor, const void* bytes, size_t count);
tt_bool tt_read(const tt_tensor* tensor, void* bytes, size_t count);

tt_tensor* tt_untilize(const tt_tensor* x);
tt_tensor* tt_to_bfp8(const tt_tensor* x);
// The rows `ids` of a row-major table, as tiles. Both the ids and a row come in multiples of 32.
tt_tensor* tt_embedding(const tt_tensor* ids, const tt_tensor* table);
// `out` may be of bf16 or of f32.
tt_bool tt_matmul(const tt_tensor* a, const tt_tensor* b, const tt_tensor* out);
// The norm of the first `cols` of each row, which end in its last tile.
tt_tensor* tt_layer_norm(const tt_tensor* x, uint32_t cols, const tt_tensor* weight, const tt_tensor* bias,
                         float epsilon);

// A circular buffer in each core's L1. Its index is its place in the program's list.
typedef struct tt_circular_buffer {
  tt_format format;
  uint32_t tiles;
  tt_bool keeps_f32;  // It unpacks straight to the destination register, and so can only be copied.
} tt_circular_buffer;

// The run-time arguments that one kernel has in common on all cores.
typedef struct tt_arguments {
  const uint32_t* words;
  size_t count;
} tt_arguments;

// A program of a reader, a writer and, unless its source is null, a compute kernel, on the first `cores` cores. Each
// core's own argument is its index. The device owns the program.
tt_program* tt_build(tt_device* device, const char* const sources[3], const tt_circular_buffer* buffers, size_t count,
                     uint32_t cores);
// A kernel must get as many arguments at each launch.
tt_bool tt_launch(tt_program* program, const tt_arguments arguments[3]);

// From here to tt_end_trace, programs are captured and do not run. Each must have run before, and nothing may be
// written or read. It needs fast dispatch.
tt_bool tt_begin_trace(tt_device* device, uint32_t* trace);
tt_bool tt_end_trace(tt_device* device, uint32_t trace);
// Runs the programs again, at the addresses that they had.
tt_bool tt_execute_trace(tt_device* device, uint32_t trace);
tt_bool tt_release_trace(tt_device* device, uint32_t trace);

#ifdef __cplusplus
}
#endif
