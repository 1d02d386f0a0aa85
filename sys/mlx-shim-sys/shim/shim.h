// A C interface to the parts of MLX that opsel uses.
//
// No exception crosses it. A function that fails returns null or 0, and leaves its reason in `mxs_last_error`.
// Arrays are lazy: only `mxs_eval` and `mxs_read` compute. Each array returned is a new handle for `mxs_array_free`.
// A stream and its arrays stay on the thread that opened it. MLX checks shapes, but not the values of indices.
//
// This file includes nothing, so that bindgen needs no system headers for any target.
#pragma once

#ifdef __cplusplus
#define MXS_NOEXCEPT noexcept
extern "C" {
#else
#define MXS_NOEXCEPT
#endif

typedef struct mxs_stream mxs_stream;
typedef struct mxs_array mxs_array;
typedef unsigned long long mxs_size;

typedef enum mxs_dtype { MXS_F32, MXS_F16, MXS_BF16, MXS_U32, MXS_U8, MXS_BOOL } mxs_dtype;

// Functions of each element, but for the last two, which work along the last axis. The sort is stable.
typedef enum mxs_unary {
  MXS_ABS, MXS_NEGATIVE, MXS_EXP, MXS_LOG, MXS_SQRT, MXS_SIN, MXS_COS, MXS_TANH, MXS_SIGMOID, MXS_ERF, MXS_SOFTMAX,
  MXS_ARGSORT
} mxs_unary;
typedef enum mxs_binary { MXS_ADD, MXS_SUBTRACT, MXS_MULTIPLY, MXS_DIVIDE, MXS_MAXIMUM, MXS_MINIMUM } mxs_binary;
// `MXS_ARGMAX` gives the first index of the largest value, or the largest u32 unless that value is finite. A NaN
// counts as the largest.
typedef enum mxs_reduction { MXS_SUM, MXS_MEAN, MXS_MAX, MXS_ARGMAX } mxs_reduction;

// Functions of the elements of several arrays, which broadcast. Each is one kernel that works in f32 and rounds once,
// to the type of its first array.
typedef enum mxs_fused {
  MXS_PRODUCT,          // a * b
  MXS_SUM_OF_PRODUCTS,  // a * b + c * d
  MXS_SIGMOID_GATE,     // a * sigmoid(b)
  MXS_SILU,             // silu(a), times b if there is one
  MXS_EXACT_GELU,       // likewise
  MXS_TANH_GELU,        // likewise
  MXS_CLAMPED_SWIGLU,   // g * sigmoid(c * g) * (u + 1), where g is a, at most d, and u is b, within ±d
  MXS_SOFT_CAP,         // b * tanh(a / b)
  MXS_DECAY,            // exp(-exp(b) * softplus(a + c))
} mxs_fused;

// A matrix in MLX's affine quantisation, or with null for its biases in MXFP4.
typedef struct mxs_packed {
  const mxs_array* codes;
  const mxs_array* scales;
  const mxs_array* biases;
  int group_size;
  int bits;
} mxs_packed;

// The reason for this thread's last failure.
const char* mxs_last_error(void) MXS_NOEXCEPT;
// The version of the headers that the shim was compiled with.
const char* mxs_header_version(void) MXS_NOEXCEPT;
// The version of the library that was loaded.
const char* mxs_library_version(void) MXS_NOEXCEPT;

// 1 when the library has a Metal backend, and that finds a GPU.
int mxs_has_metal_gpu(void) MXS_NOEXCEPT;
// The GPU's name, valid for the life of the process.
const char* mxs_gpu_name(void) MXS_NOEXCEPT;
// The bytes that the GPU can keep in use without paging, and the most that one of its buffers can have.
mxs_size mxs_gpu_working_set(void) MXS_NOEXCEPT;
mxs_size mxs_gpu_largest_buffer(void) MXS_NOEXCEPT;

// The most bytes that arrays have held at once, in the whole process.
mxs_size mxs_peak_memory(void) MXS_NOEXCEPT;
// Returns the buffers that MLX keeps for reuse to the system.
int mxs_clear_cache(void) MXS_NOEXCEPT;

// This thread's stream on the GPU, or else on the CPU. For the whole process, it turns TF32 off and lets the GPU's
// recommended working set stay resident.
mxs_stream* mxs_stream_open(int gpu) MXS_NOEXCEPT;
void mxs_stream_free(mxs_stream* s) MXS_NOEXCEPT;

// Copies `size` bytes, of any alignment, into a new row-major array of just that size.
mxs_array* mxs_array_new(const void* data, mxs_size size, const int* shape, int rank, mxs_dtype dtype) MXS_NOEXCEPT;
void mxs_array_free(mxs_array* a) MXS_NOEXCEPT;
// 1 when the elements have this type.
int mxs_array_is(const mxs_array* a, mxs_dtype dtype) MXS_NOEXCEPT;
// Identifies the buffer of an evaluated array. It is null for one that has none yet.
const void* mxs_array_buffer(const mxs_array* a) MXS_NOEXCEPT;
// Computes arrays of the stream, as one graph, and waits until the stream is idle.
int mxs_eval(const mxs_stream* s, const mxs_array* const* arrays, int count) MXS_NOEXCEPT;
// Evaluates an array of just `size` bytes, and copies it out in row-major order.
int mxs_read(const mxs_stream* s, const mxs_array* a, void* out, mxs_size size) MXS_NOEXCEPT;

mxs_array* mxs_zeros(const mxs_stream* s, const int* shape, int rank, mxs_dtype dtype) MXS_NOEXCEPT;
mxs_array* mxs_astype(const mxs_stream* s, const mxs_array* a, mxs_dtype dtype) MXS_NOEXCEPT;
mxs_array* mxs_reshape(const mxs_stream* s, const mxs_array* a, const int* shape, int rank) MXS_NOEXCEPT;
// `[parts * rows, cols]` as `[parts, rows, cols]`.
mxs_array* mxs_split_rows(const mxs_stream* s, const mxs_array* a, int parts) MXS_NOEXCEPT;
mxs_array* mxs_swapaxes(const mxs_stream* s, const mxs_array* a, int first, int second) MXS_NOEXCEPT;
// The same values in row-major order, in a buffer that is hardly larger than they are.
mxs_array* mxs_contiguous(const mxs_stream* s, const mxs_array* a) MXS_NOEXCEPT;
mxs_array* mxs_slice(const mxs_stream* s, const mxs_array* a, int axis, int start, int stop) MXS_NOEXCEPT;
mxs_array* mxs_take(const mxs_stream* s, const mxs_array* a, int axis, const mxs_array* indices) MXS_NOEXCEPT;
// Each row of `indices` picks from its own row of `a`.
mxs_array* mxs_take_in_rows(const mxs_stream* s, const mxs_array* a, const mxs_array* indices) MXS_NOEXCEPT;
mxs_array* mxs_concatenate(const mxs_stream* s, const mxs_array* const* arrays, int count, int axis) MXS_NOEXCEPT;

// Both give `a` with some entries of an axis replaced. They write to its buffer when, at evaluation, no other handle
// or view of it is alive. `updates` has a leading axis for the indices, and a size of 1 at `axis` after that.
mxs_array* mxs_slice_update(const mxs_stream* s, const mxs_array* a, int axis, int start,
                            const mxs_array* update) MXS_NOEXCEPT;
mxs_array* mxs_scatter(const mxs_stream* s, const mxs_array* a, int axis, const mxs_array* indices,
                       const mxs_array* updates) MXS_NOEXCEPT;

mxs_array* mxs_apply(const mxs_stream* s, mxs_unary function, const mxs_array* a) MXS_NOEXCEPT;
mxs_array* mxs_combine(const mxs_stream* s, mxs_binary function, const mxs_array* a, const mxs_array* b) MXS_NOEXCEPT;
// Along the last axis, which stays with a size of 1.
mxs_array* mxs_reduce(const mxs_stream* s, mxs_reduction function, const mxs_array* a) MXS_NOEXCEPT;

mxs_array* mxs_fuse(const mxs_stream* s, mxs_fused function, const mxs_array* const* arrays, int count) MXS_NOEXCEPT;

mxs_array* mxs_matmul(const mxs_stream* s, const mxs_array* a, const mxs_array* b) MXS_NOEXCEPT;
// `x` times the transpose of `w`.
mxs_array* mxs_quantized_matmul(const mxs_stream* s, const mxs_array* x, mxs_packed w) MXS_NOEXCEPT;
// Each matrix of `x`, broadcast against `ids`, times the transpose of the matrix of the stack `w` that its id names.
mxs_array* mxs_gather_matmul(const mxs_stream* s, const mxs_array* x, const mxs_array* w,
                             const mxs_array* ids) MXS_NOEXCEPT;
mxs_array* mxs_gather_quantized_matmul(const mxs_stream* s, const mxs_array* x, mxs_packed w,
                                       const mxs_array* ids) MXS_NOEXCEPT;
mxs_array* mxs_dequantize(const mxs_stream* s, mxs_packed w) MXS_NOEXCEPT;

mxs_array* mxs_rms_norm(const mxs_stream* s, const mxs_array* x, const mxs_array* weight, float epsilon) MXS_NOEXCEPT;
mxs_array* mxs_layer_norm(const mxs_stream* s, const mxs_array* x, const mxs_array* weight, const mxs_array* bias,
                          float epsilon) MXS_NOEXCEPT;
// A row for each position below `positions`: the cosines of it times `inverse_frequencies`, then the sines.
mxs_array* mxs_cos_sin(const mxs_stream* s, int positions, const mxs_array* inverse_frequencies) MXS_NOEXCEPT;
// Rotate-half RoPE of `[tokens, heads, 1, head_dim]`. A pair's angle is its token's position over its divisor.
mxs_array* mxs_rope(const mxs_stream* s, const mxs_array* x, const mxs_array* positions,
                    const mxs_array* divisors) MXS_NOEXCEPT;
// Grouped-query attention of `[heads, length, head_dim]` arrays. `mask` is null, or booleans `[queries, keys]`. With
// `causal` instead, the last query sees every key, and each one before it a key less. A `soft_cap` above 0 bends the
// scores to stay within it. `sinks` is null, or one more score for each head.
mxs_array* mxs_attention(const mxs_stream* s, const mxs_array* q, const mxs_array* k, const mxs_array* v, float scale,
                         int causal, const mxs_array* mask, float soft_cap, const mxs_array* sinks) MXS_NOEXCEPT;
// The gated delta rule over one sequence. `inputs` are its queries, keys and values, each `[tokens, heads, size]`, its
// decays and its strengths, each `[tokens, heads]`, and its state, `[heads, key size, value size]`. On success
// `state` is a new handle too, of the state after the last token.
mxs_array* mxs_gated_delta(const mxs_stream* s, const mxs_array* const* inputs, mxs_array** state) MXS_NOEXCEPT;

#ifdef __cplusplus
}
#endif
