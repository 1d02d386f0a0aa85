#include "shim.h"

#include <mlx/allocator.h>
#include <mlx/backend/metal/metal.h>
#include <mlx/compile.h>
#include <mlx/fast.h>
#include <mlx/memory.h>
#include <mlx/ops.h>
#include <mlx/transforms.h>
#include <mlx/utils.h>
#include <mlx/version.h>

#include <cstdio>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <numbers>
#include <stdexcept>

namespace mx = mlx::core;

using Arrays = std::vector<mx::array>;
using Kernel = std::function<Arrays(const Arrays&)>;

struct mxs_array {
  mx::array value;
};

struct mxs_stream {
  mx::Stream value;
  // Each is made at its first use.
  mutable std::map<mxs_fused, Kernel> kernels;
};

namespace {

// A fixed buffer, since reporting a failed allocation must not allocate.
thread_local char last_error[1024];

// The result of `work`, or the zero of its type when it throws.
template <class Work>
auto guard(Work work) noexcept -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
  } catch (...) {
    std::snprintf(last_error, sizeof last_error, "an exception of an unknown type");
  }
  return {};
}

template <class Work>
mxs_array* new_handle(Work work) noexcept {
  return guard([&] { return new mxs_array{work()}; });
}

template <class Work>
int succeeds(Work work) noexcept {
  return guard([&] {
    work();
    return 1;
  });
}

mx::Dtype to_dtype(mxs_dtype dtype) {
  switch (dtype) {
    case MXS_F32: return mx::float32;
    case MXS_F16: return mx::float16;
    case MXS_BF16: return mx::bfloat16;
    case MXS_U32: return mx::uint32;
    case MXS_U8: return mx::uint8;
    case MXS_BOOL: return mx::bool_;
  }
  throw std::invalid_argument("unknown dtype");
}

Arrays to_arrays(const mxs_array* const* handles, int count) {
  Arrays arrays;
  arrays.reserve(count);
  for (int i = 0; i < count; i++) arrays.push_back(handles[i]->value);
  return arrays;
}

void check_size(mxs_size expected, mxs_size found) {
  if (expected != found) {
    throw std::invalid_argument("the array has " + std::to_string(expected) + " bytes, the host's buffer " +
                                std::to_string(found));
  }
}

// The corners of the part of `a` that has `start..stop` along an axis.
std::pair<mx::Shape, mx::Shape> corners(const mx::array& a, int axis, int start, int stop) {
  if (axis < 0 || axis >= static_cast<int>(a.ndim()) || start < 0 || start > stop || stop > a.shape(axis)) {
    throw std::out_of_range("the slice lies outside the array");
  }
  mx::Shape first(a.ndim(), 0), last = a.shape();
  first[axis] = start;
  last[axis] = stop;
  return {first, last};
}

// Compiles elementwise work on f32 into one kernel for any shape, whose result has the type of its first input.
template <class Work>
Kernel fuse(mx::Stream s, Work work) {
  Kernel rounded = [=](const Arrays& inputs) {
    Arrays wide;
    for (const auto& input : inputs) wide.push_back(mx::astype(input, mx::float32, s));
    return Arrays{mx::astype(work(wide), inputs[0].dtype(), s)};
  };
  return mx::compile(rounded, /* shapeless */ true);
}

// `x[0] * phi(x[0])`, times `x[1]` if there is one.
template <class Phi>
Kernel gated(mx::Stream s, Phi phi) {
  return fuse(s, [=](const Arrays& x) {
    auto activated = mx::multiply(x[0], phi(x[0]), s);
    return x.size() > 1 ? mx::multiply(activated, x[1], s) : activated;
  });
}

Kernel make_kernel(mx::Stream s, mxs_fused function) {
  auto times = [s](float factor, const mx::array& x) { return mx::multiply(mx::array(factor), x, s); };
  auto sigmoid = [s](const mx::array& x) { return mx::sigmoid(x, s); };
  switch (function) {
    case MXS_PRODUCT: return fuse(s, [=](const Arrays& x) { return mx::multiply(x.at(0), x.at(1), s); });
    case MXS_SUM_OF_PRODUCTS:
      return fuse(s, [=](const Arrays& x) {
        return mx::add(mx::multiply(x.at(0), x.at(1), s), mx::multiply(x.at(2), x.at(3), s), s);
      });
    case MXS_SIGMOID_GATE: return fuse(s, [=](const Arrays& x) { return mx::multiply(x.at(0), sigmoid(x.at(1)), s); });
    case MXS_SILU: return gated(s, sigmoid);
    case MXS_EXACT_GELU:
      return gated(s, [=](const mx::array& x) {
        return times(0.5f, mx::add(mx::array(1.0f), mx::erf(times(std::numbers::sqrt2_v<float> / 2, x), s), s));
      });
    case MXS_TANH_GELU:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits where it is small.
      return gated(s, [=](const mx::array& x) {
        auto cubic = mx::add(x, times(0.044715f, mx::multiply(x, mx::square(x, s), s)), s);
        return sigmoid(times(2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>, cubic));
      });
    case MXS_CLAMPED_SWIGLU:
      return fuse(s, [=](const Arrays& x) {
        auto gate = mx::minimum(x.at(0), x.at(3), s);
        auto up = mx::maximum(mx::minimum(x[1], x[3], s), mx::negative(x[3], s), s);
        auto activated = mx::multiply(gate, sigmoid(mx::multiply(x[2], gate, s)), s);
        return mx::multiply(activated, mx::add(up, mx::array(1.0f), s), s);
      });
    case MXS_SOFT_CAP:
      return fuse(s, [=](const Arrays& x) {
        return mx::multiply(x.at(1), mx::tanh(mx::divide(x.at(0), x.at(1), s), s), s);
      });
    case MXS_DECAY:
      return fuse(s, [=](const Arrays& x) {
        auto softplus = mx::logaddexp(mx::add(x.at(0), x.at(2), s), mx::array(0.0f), s);
        return mx::exp(mx::negative(mx::multiply(mx::exp(x[1], s), softplus, s), s), s);
      });
  }
  throw std::invalid_argument("unknown function");
}

mx::array run_kernel(const mxs_stream* s, mxs_fused function, const Arrays& inputs) {
  auto known = s->kernels.find(function);
  if (known == s->kernels.end()) known = s->kernels.emplace(function, make_kernel(s->value, function)).first;
  return known->second(inputs).at(0);
}

std::optional<mx::array> if_given(const mxs_array* a) { return a ? std::optional(a->value) : std::nullopt; }

const char* mode_of(const mxs_packed& w) { return w.biases ? "affine" : "mxfp4"; }

mxs_size gpu_size(const char* name) noexcept {
  return guard([&] { return std::get<size_t>(mx::device_info(mx::Device::gpu).at(name)); });
}

// MLX's attention kernel takes no cap, so these are its steps one by one. The scores are bent and weighed in f32.
mx::array capped_attention(const mxs_stream* on, const mx::array& q, const mx::array& k, const mx::array& v,
                           float scale, bool causal, std::optional<mx::array> mask, float cap,
                           const std::optional<mx::array>& sinks) {
  const mx::Stream s = on->value;
  const int heads = q.shape(0), queries = q.shape(1), kv_heads = k.shape(0), keys = k.shape(1);
  // The queries of the heads that share a KV head are the rows of one product.
  auto products = mx::matmul(mx::reshape(q, {kv_heads, -1, q.shape(2)}, s), mx::swapaxes(k, 1, 2, s), s);
  auto scores = mx::astype(mx::reshape(products, {heads, queries, keys}, s), mx::float32, s);
  scores = run_kernel(on, MXS_SOFT_CAP, {mx::multiply(scores, mx::array(scale), s), mx::array(cap)});
  if (causal) mask = mx::tri(queries, keys, keys - queries, mx::bool_, s);
  if (mask) scores = mx::where(*mask, scores, mx::array(-std::numeric_limits<float>::infinity()), s);
  if (sinks) {
    auto column = mx::broadcast_to(mx::reshape(*sinks, {heads, 1, 1}, s), {heads, queries, 1}, s);
    scores = mx::concatenate({scores, column}, 2, s);
  }
  auto weights = mx::slice(mx::softmax(scores, -1, /* precise */ true, s), {0, 0, 0}, {heads, queries, keys}, s);
  auto out = mx::matmul(mx::reshape(mx::astype(weights, v.dtype(), s), {kv_heads, -1, keys}, s), v, s);
  return mx::reshape(out, {heads, queries, v.shape(2)}, s);
}

mx::array argmax_if_finite(const mx::array& a, mx::Stream s) {
  // The maximum of a row with a NaN is NaN.
  auto is_finite = mx::isfinite(mx::max(a, -1, /* keepdims */ true, s), s);
  auto none = mx::array(std::numeric_limits<uint32_t>::max(), mx::uint32);
  return mx::where(is_finite, mx::argmax(a, -1, /* keepdims */ true, s), none, s);
}

}  // namespace

#define MXS_TEXT(number) #number
#define MXS_VERSION(x, y, z) MXS_TEXT(x) "." MXS_TEXT(y) "." MXS_TEXT(z)

const char* mxs_last_error() noexcept { return last_error; }

const char* mxs_header_version() noexcept {
  return MXS_VERSION(MLX_VERSION_MAJOR, MLX_VERSION_MINOR, MLX_VERSION_PATCH);
}

const char* mxs_library_version() noexcept { return guard(mx::version); }

int mxs_has_metal_gpu() noexcept {
  // The first is true of any build with the backend, and the second of a CUDA build too.
  return guard([] { return mx::metal::is_available() && mx::device_count(mx::Device::gpu) > 0; });
}

const char* mxs_gpu_name() noexcept {
  return guard([] { return std::get<std::string>(mx::device_info(mx::Device::gpu).at("device_name")).c_str(); });
}

mxs_size mxs_gpu_working_set() noexcept { return gpu_size("max_recommended_working_set_size"); }

mxs_size mxs_gpu_largest_buffer() noexcept { return gpu_size("max_buffer_length"); }

mxs_size mxs_peak_memory() noexcept { return guard(mx::get_peak_memory); }

int mxs_clear_cache() noexcept { return succeeds(mx::clear_cache); }

mxs_stream* mxs_stream_open(int gpu) noexcept {
  return guard([&] {
    mx::Stream s = mx::default_stream(gpu ? mx::Device::gpu : mx::Device::cpu);
    // Newer GPUs would otherwise multiply f32 matrices with a shorter mantissa.
    mx::config::update("MLX_ENABLE_TF32", 0);
    const auto& info = mx::device_info(s.device);
    if (auto limit = info.find("max_recommended_working_set_size"); limit != info.end()) {
      // macOS may otherwise page a large model's weights out between steps. A refusal costs only speed.
      guard([&] { return mx::set_wired_limit(std::get<size_t>(limit->second)); });
    }
    return new mxs_stream{s, {}};
  });
}

void mxs_stream_free(mxs_stream* s) noexcept { delete s; }

mxs_array* mxs_array_new(const void* data, mxs_size size, const int* shape, int rank, mxs_dtype dtype) noexcept {
  return new_handle([&] {
    mx::array a(mx::allocator::malloc(size), mx::Shape(shape, shape + rank), to_dtype(dtype));
    check_size(a.nbytes(), size);
    if (!a.buffer().ptr()) throw std::bad_alloc();
    std::memcpy(a.data<char>(), data, size);
    return a;
  });
}

void mxs_array_free(mxs_array* a) noexcept { delete a; }

int mxs_array_is(const mxs_array* a, mxs_dtype dtype) noexcept {
  return guard([&] { return a->value.dtype() == to_dtype(dtype); });
}

const void* mxs_array_buffer(const mxs_array* a) noexcept {
  return a->value.data_shared_ptr() ? a->value.buffer().ptr() : nullptr;
}

int mxs_eval(const mxs_stream* s, const mxs_array* const* arrays, int count) noexcept {
  return succeeds([&] {
    // `eval` alone can return while Metal's command buffers still hold their inputs, and a cache that is held is
    // copied by the next write. Queued behind the work, the wait for them costs no second round trip.
    Arrays outputs = to_arrays(arrays, count);
    mx::async_eval(outputs);
    mx::synchronize(s->value);
    mx::eval(outputs);
  });
}

int mxs_read(const mxs_stream* s, const mxs_array* a, void* out, mxs_size size) noexcept {
  return succeeds([&] {
    mx::array source = a->value;
    check_size(source.nbytes(), size);
    source.eval();
    if (!source.flags().row_contiguous) {
      source = mx::contiguous(source, /* allow_col_major */ false, s->value);
      source.eval();
    }
    std::memcpy(out, source.data<char>(), size);
  });
}

mxs_array* mxs_zeros(const mxs_stream* s, const int* shape, int rank, mxs_dtype dtype) noexcept {
  return new_handle([&] { return mx::zeros(mx::Shape(shape, shape + rank), to_dtype(dtype), s->value); });
}

mxs_array* mxs_astype(const mxs_stream* s, const mxs_array* a, mxs_dtype dtype) noexcept {
  return new_handle([&] { return mx::astype(a->value, to_dtype(dtype), s->value); });
}

mxs_array* mxs_reshape(const mxs_stream* s, const mxs_array* a, const int* shape, int rank) noexcept {
  return new_handle([&] { return mx::reshape(a->value, mx::Shape(shape, shape + rank), s->value); });
}

mxs_array* mxs_split_rows(const mxs_stream* s, const mxs_array* a, int parts) noexcept {
  return new_handle([&] { return mx::unflatten(a->value, 0, {parts, -1}, s->value); });
}

mxs_array* mxs_swapaxes(const mxs_stream* s, const mxs_array* a, int first, int second) noexcept {
  return new_handle([&] { return mx::swapaxes(a->value, first, second, s->value); });
}

mxs_array* mxs_contiguous(const mxs_stream* s, const mxs_array* a) noexcept {
  return new_handle([&] { return mx::contiguous(a->value, /* allow_col_major */ false, s->value); });
}

mxs_array* mxs_slice(const mxs_stream* s, const mxs_array* a, int axis, int start, int stop) noexcept {
  return new_handle([&] {
    auto [first, last] = corners(a->value, axis, start, stop);
    return mx::slice(a->value, first, last, s->value);
  });
}

mxs_array* mxs_take(const mxs_stream* s, const mxs_array* a, int axis, const mxs_array* indices) noexcept {
  return new_handle([&] { return mx::take(a->value, indices->value, axis, s->value); });
}

mxs_array* mxs_take_in_rows(const mxs_stream* s, const mxs_array* a, const mxs_array* indices) noexcept {
  return new_handle([&] { return mx::take_along_axis(a->value, indices->value, -1, s->value); });
}

mxs_array* mxs_concatenate(const mxs_stream* s, const mxs_array* const* arrays, int count, int axis) noexcept {
  return new_handle([&] { return mx::concatenate(to_arrays(arrays, count), axis, s->value); });
}

mxs_array* mxs_slice_update(const mxs_stream* s, const mxs_array* a, int axis, int start,
                            const mxs_array* update) noexcept {
  return new_handle([&] {
    auto [first, last] = corners(a->value, axis, start, start + update->value.shape(axis));
    return mx::slice_update(a->value, update->value, first, last, s->value);
  });
}

mxs_array* mxs_scatter(const mxs_stream* s, const mxs_array* a, int axis, const mxs_array* indices,
                       const mxs_array* updates) noexcept {
  return new_handle([&] { return mx::scatter(a->value, indices->value, updates->value, axis, s->value); });
}

mxs_array* mxs_apply(const mxs_stream* s, mxs_unary function, const mxs_array* a) noexcept {
  return new_handle([&] {
    const mx::array& x = a->value;
    const mx::Stream on = s->value;
    switch (function) {
      case MXS_ABS: return mx::abs(x, on);
      case MXS_NEGATIVE: return mx::negative(x, on);
      case MXS_EXP: return mx::exp(x, on);
      case MXS_LOG: return mx::log(x, on);
      case MXS_SQRT: return mx::sqrt(x, on);
      case MXS_SIN: return mx::sin(x, on);
      case MXS_COS: return mx::cos(x, on);
      case MXS_TANH: return mx::tanh(x, on);
      case MXS_SIGMOID: return mx::sigmoid(x, on);
      case MXS_ERF: return mx::erf(x, on);
      case MXS_SOFTMAX: return mx::softmax(x, -1, /* precise */ true, on);
      case MXS_ARGSORT: return mx::argsort(x, -1, on);
    }
    throw std::invalid_argument("unknown function");
  });
}

mxs_array* mxs_combine(const mxs_stream* s, mxs_binary function, const mxs_array* a, const mxs_array* b) noexcept {
  return new_handle([&] {
    switch (function) {
      case MXS_ADD: return mx::add(a->value, b->value, s->value);
      case MXS_SUBTRACT: return mx::subtract(a->value, b->value, s->value);
      case MXS_MULTIPLY: return mx::multiply(a->value, b->value, s->value);
      case MXS_DIVIDE: return mx::divide(a->value, b->value, s->value);
      case MXS_MAXIMUM: return mx::maximum(a->value, b->value, s->value);
      case MXS_MINIMUM: return mx::minimum(a->value, b->value, s->value);
    }
    throw std::invalid_argument("unknown function");
  });
}

mxs_array* mxs_reduce(const mxs_stream* s, mxs_reduction function, const mxs_array* a) noexcept {
  return new_handle([&] {
    switch (function) {
      case MXS_SUM: return mx::sum(a->value, -1, /* keepdims */ true, s->value);
      case MXS_MEAN: return mx::mean(a->value, -1, /* keepdims */ true, s->value);
      case MXS_MAX: return mx::max(a->value, -1, /* keepdims */ true, s->value);
      case MXS_ARGMAX: return argmax_if_finite(a->value, s->value);
    }
    throw std::invalid_argument("unknown function");
  });
}

mxs_array* mxs_fuse(const mxs_stream* s, mxs_fused function, const mxs_array* const* arrays, int count) noexcept {
  return new_handle([&] { return run_kernel(s, function, to_arrays(arrays, count)); });
}

mxs_array* mxs_matmul(const mxs_stream* s, const mxs_array* a, const mxs_array* b) noexcept {
  return new_handle([&] { return mx::matmul(a->value, b->value, s->value); });
}

mxs_array* mxs_quantized_matmul(const mxs_stream* s, const mxs_array* x, mxs_packed w) noexcept {
  return new_handle([&] {
    return mx::quantized_matmul(x->value, w.codes->value, w.scales->value, if_given(w.biases), /* transpose */ true,
                                w.group_size, w.bits, mode_of(w), s->value);
  });
}

mxs_array* mxs_gather_matmul(const mxs_stream* s, const mxs_array* x, const mxs_array* w,
                             const mxs_array* ids) noexcept {
  return new_handle([&] {
    // The CPU stream has this kernel only for f32.
    mx::Dtype dtype = s->value.device == mx::Device::cpu ? mx::float32 : x->value.dtype();
    auto columns = mx::swapaxes(mx::astype(w->value, dtype, s->value), -1, -2, s->value);
    auto out = mx::gather_mm(mx::astype(x->value, dtype, s->value), columns, /* lhs_indices */ std::nullopt, ids->value,
                             /* sorted_indices */ false, s->value);
    return mx::astype(out, x->value.dtype(), s->value);
  });
}

mxs_array* mxs_gather_quantized_matmul(const mxs_stream* s, const mxs_array* x, mxs_packed w,
                                       const mxs_array* ids) noexcept {
  return new_handle([&] {
    return mx::gather_qmm(x->value, w.codes->value, w.scales->value, if_given(w.biases), /* lhs_indices */ std::nullopt,
                          ids->value, /* transpose */ true, w.group_size, w.bits, mode_of(w),
                          /* global_scale */ std::nullopt, /* sorted_indices */ false, s->value);
  });
}

mxs_array* mxs_dequantize(const mxs_stream* s, mxs_packed w) noexcept {
  return new_handle([&] {
    return mx::dequantize(w.codes->value, w.scales->value, if_given(w.biases), w.group_size, w.bits, mode_of(w),
                          /* global_scale */ std::nullopt, mx::float32, s->value);
  });
}

mxs_array* mxs_rms_norm(const mxs_stream* s, const mxs_array* x, const mxs_array* weight, float epsilon) noexcept {
  return new_handle([&] { return mx::fast::rms_norm(x->value, weight->value, epsilon, s->value); });
}

mxs_array* mxs_layer_norm(const mxs_stream* s, const mxs_array* x, const mxs_array* weight, const mxs_array* bias,
                          float epsilon) noexcept {
  return new_handle([&] { return mx::fast::layer_norm(x->value, weight->value, bias->value, epsilon, s->value); });
}

mxs_array* mxs_cos_sin(const mxs_stream* s, int positions, const mxs_array* inverse_frequencies) noexcept {
  return new_handle([&] {
    auto angles = mx::outer(mx::arange(positions, s->value), inverse_frequencies->value, s->value);
    return mx::concatenate({mx::cos(angles, s->value), mx::sin(angles, s->value)}, 1, s->value);
  });
}

mxs_array* mxs_rope(const mxs_stream* s, const mxs_array* x, const mxs_array* positions,
                    const mxs_array* divisors) noexcept {
  return new_handle([&] {
    return mx::fast::rope(x->value, x->value.shape(-1), /* traditional */ false, /* base */ std::nullopt,
                          /* scale */ 1.0f, positions->value, divisors->value, s->value);
  });
}

mxs_array* mxs_attention(const mxs_stream* s, const mxs_array* q, const mxs_array* k, const mxs_array* v, float scale,
                         int causal, const mxs_array* mask, float soft_cap, const mxs_array* sinks) noexcept {
  return new_handle([&] {
    if (soft_cap > 0) {
      return capped_attention(s, q->value, k->value, v->value, scale, causal, if_given(mask), soft_cap, if_given(sinks));
    }
    auto batch = [&](const mxs_array* a) { return mx::expand_dims(a->value, 0, s->value); };
    auto narrow_sinks = sinks ? std::optional(mx::astype(sinks->value, q->value.dtype(), s->value)) : std::nullopt;
    auto out = mx::fast::scaled_dot_product_attention(batch(q), batch(k), batch(v), scale, /* window_size */ -1,
                                                      causal ? "causal" : "", if_given(mask), narrow_sinks,
                                                      /* force_fused */ false, s->value);
    return mx::squeeze(out, 0, s->value);
  });
}

mxs_array* mxs_gated_delta(const mxs_stream* s, const mxs_array* const* inputs, mxs_array** state) noexcept {
  return guard([&] {
    Arrays x = to_arrays(inputs, 6);
    for (auto& input : x) input = mx::expand_dims(input, 0, s->value);
    // MLX keeps a head's state transposed. From one step to the next both transposes are views, and nothing moves.
    auto turned = [&](const mx::array& a) { return mx::swapaxes(a, -1, -2, s->value); };
    Arrays out = mx::fast::gated_delta_update(x[0], x[1], x[2], x[3], x[4], turned(x[5]), std::nullopt, s->value);
    auto values = std::make_unique<mxs_array>(mxs_array{mx::squeeze(out.at(0), 0, s->value)});
    *state = new mxs_array{turned(mx::squeeze(out.at(1), 0, s->value))};
    return values.release();
  });
}
