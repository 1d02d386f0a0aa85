#include "shim.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

#include <tt-metalium/distributed.hpp>
#include <tt-metalium/host_api.hpp>
#include <tt-metalium/work_split.hpp>
#include <ttnn/device.hpp>
#include <ttnn/operations/core/to_memory_config/to_memory_config_op.hpp>
#include <ttnn/operations/data_movement/concat/concat.hpp>
#include <ttnn/operations/data_movement/slice/slice.hpp>
#include <ttnn/operations/data_movement/untilize/untilize.hpp>
#include <ttnn/operations/eltwise/binary/binary.hpp>
#include <ttnn/operations/embedding/embedding.hpp>
#include <ttnn/operations/experimental/paged_cache/paged_cache.hpp>
#include <ttnn/operations/experimental/reshape/view.hpp>
#include <ttnn/operations/experimental/transformer/rotary_embedding/rotary_embedding.hpp>
#include <ttnn/operations/matmul/matmul.hpp>
#include <ttnn/operations/normalization/rmsnorm/rmsnorm.hpp>
#include <ttnn/operations/reduction/argmax/argmax.hpp>
#include <ttnn/operations/transformer/sdpa_decode/sdpa_decode.hpp>
#include <ttnn/tensor/tensor.hpp>
#include <ttnn/tensor/tensor_ops.hpp>

namespace metal = tt::tt_metal;
using ttnn::Tensor;

struct tt_device {
  std::shared_ptr<metal::distributed::MeshDevice> mesh;
  std::unordered_set<tt_tensor*> tensors;
  int saved_stdout = -1;
};

struct tt_tensor {
  tt_device* device;
  std::optional<Tensor> value;
};

namespace {

constexpr uint32_t kTile = 32;
constexpr auto none = std::nullopt;

// Sums in f32. HiFi3 leaves out only the product of both operands' lowest bits, and unlike HiFi4 is safe with f32 sums
// on Wormhole.
const ttnn::DeviceComputeKernelConfig kExact{
    .math_fidelity = metal::MathFidelity::HiFi3, .math_approx_mode = false, .fp32_dest_acc_en = true};

thread_local char last_error[2048];

template <class Work>
auto guarded(Work work) noexcept -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
  } catch (...) {
    std::snprintf(last_error, sizeof last_error, "TT-NN threw something that is not an exception");
  }
  return {};
}

template <class Work>
bool succeeds(Work work) noexcept {
  return guarded([&] {
    work();
    return true;
  });
}

template <class Work>
tt_tensor* produce(tt_device* device, Work work) noexcept {
  return guarded([&] {
    auto tensor = std::make_unique<tt_tensor>(device, work());
    device->tensors.insert(tensor.get());
    return tensor.release();
  });
}

metal::distributed::MeshDevice& mesh(tt_device* device) {
  if (!device->mesh) throw std::logic_error("the device is closed");
  return *device->mesh;
}

const Tensor& value(const tt_tensor* tensor) {
  if (!tensor->value) throw std::logic_error("the device is closed");
  return *tensor->value;
}

size_t size_in_bytes(const Tensor& tensor) { return tensor.physical_volume() * tensor.element_size(); }

// Copies take no region: under slow dispatch, TT-Metal adds its offset to the host's pointer too.
void expect_size(const Tensor& tensor, size_t count) {
  if (count != size_in_bytes(tensor)) throw std::invalid_argument("a copy must have the size of its tensor");
}

// Launching costs time for each core, so a call gets no more of them than it has pieces of work.
auto cores_for(tt_device* device, size_t pieces) {
  const auto grid = mesh(device).compute_with_storage_grid_size();
  return metal::num_cores_to_corerangeset(std::min<size_t>(pieces, grid.x * grid.y), grid, true);
}

auto cores_for_tiles(const tt_tensor* x) { return cores_for(x->device, value(x).physical_volume() / (kTile * kTile)); }

void point_stdout_at(int descriptor) {
  std::fflush(stdout);
  dup2(descriptor, STDOUT_FILENO);
}

int divert_stdout() {
  const int saved = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  point_stdout_at(STDERR_FILENO);
  return saved;
}

void restore_stdout(int saved) {
  if (saved < 0) return;
  point_stdout_at(saved);
  close(saved);
}

// TT-Metal's static destructors print too. Handlers run last in, first out, so this follows the calls that made them.
void divert_stdout_at_exit() {
  std::atexit([] { point_stdout_at(STDERR_FILENO); });
}

// TT-Metal takes these from the environment alone, and only before `main` is it safe to change. The user's values stay.
[[gnu::constructor]] void set_default_environment() {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  const auto is_absolute = [](const char* path) { return path && *path == '/'; };
  const std::string base = is_absolute(cache) ? cache : is_absolute(home) ? home + std::string("/.cache") : "/tmp";
  // Else logs go to the working folder.
  setenv("TT_METAL_LOGS_PATH", (base + "/opsel/tt-metal").c_str(), 0);
  // The inspector logs every program, and listens on a port.
  setenv("TT_METAL_INSPECTOR", "0", 0);
#ifdef TT_SHIM_RUNTIME_ROOT
  setenv("TT_METAL_RUNTIME_ROOT", TT_SHIM_RUNTIME_ROOT, 0);
#endif
}

}  // namespace

const char* tt_last_error(void) { return last_error; }

bool tt_count_devices(size_t* count) {
  const int saved = divert_stdout();
  const bool counted = succeeds([&] { *count = metal::GetNumAvailableDevices(); });
  restore_stdout(saved);
  divert_stdout_at_exit();
  return counted;
}

tt_device* tt_open(int index) {
  const int saved = divert_stdout();
  tt_device* device = guarded([&] {
    auto opened = std::make_unique<tt_device>();
    opened->mesh = ttnn::open_mesh_device(index);
    opened->mesh->enable_program_cache();
    opened->saved_stdout = saved;
    return opened.release();
  });
  if (!device) restore_stdout(saved);
  divert_stdout_at_exit();
  return device;
}

bool tt_close(tt_device* device) {
  if (!device->mesh) return true;
  const bool closed = succeeds([&] {
    const auto closing = std::move(device->mesh);
    for (tt_tensor* tensor : device->tensors) tensor->value.reset();
    ttnn::close_device(*closing);
  });
  restore_stdout(device->saved_stdout);
  return closed;
}

void tt_free_device(tt_device* device) {
  tt_close(device);
  delete device;
}

bool tt_describe(tt_device* device, tt_chip_info* info) {
  return succeeds([&] {
    const auto& chip = mesh(device);
    const auto grid = chip.compute_with_storage_grid_size();
    info->architecture = chip.arch() == tt::ARCH::BLACKHOLE     ? "Blackhole"
                         : chip.arch() == tt::ARCH::WORMHOLE_B0 ? "Wormhole"
                                                                : "Tenstorrent";
    info->grid_x = grid.x;
    info->grid_y = grid.y;
    info->dram_bytes = uint64_t{chip.dram_size_per_channel()} * chip.num_dram_channels();
  });
}

bool tt_count_programs(tt_device* device, size_t* count) {
  return succeeds([&] { *count = mesh(device).num_program_cache_entries(); });
}

bool tt_synchronize(tt_device* device) {
  return succeeds([&] { metal::distributed::Finish(mesh(device).mesh_command_queue()); });
}

tt_tensor* tt_allocate(tt_device* device, tt_format format, tt_shape shape) {
  return produce(device, [&] {
    const auto type = format == TT_UINT32_ROWS  ? metal::DataType::UINT32
                      : format == TT_INT32_ROWS ? metal::DataType::INT32
                                                : metal::DataType::BFLOAT16;
    const metal::PageConfig pages(format == TT_BF16_TILES ? metal::Layout::TILE : metal::Layout::ROW_MAJOR);
    const auto [a, b, rows, cols] = shape.dims;
    const metal::TensorSpec spec(metal::Shape({a, b, rows, cols}), metal::TensorLayout(type, pages, {}));
    return ttnn::create_device_tensor(spec, &mesh(device));
  });
}

void tt_free_tensor(tt_tensor* tensor) {
  tensor->device->tensors.erase(tensor);
  delete tensor;
}

bool tt_count_bytes(const tt_tensor* tensor, size_t* count) {
  return succeeds([&] { *count = size_in_bytes(value(tensor)); });
}

bool tt_write(const tt_tensor* tensor, const void* bytes, size_t count) {
  return succeeds([&] {
    Tensor target = value(tensor);
    expect_size(target, count);
    auto& queue = mesh(tensor->device).mesh_command_queue();
    ttnn::copy_to_device(queue, static_cast<const std::byte*>(bytes), target);
    metal::distributed::Finish(queue);
  });
}

bool tt_read(const tt_tensor* tensor, void* bytes, size_t count) {
  return succeeds([&] {
    expect_size(value(tensor), count);
    ttnn::copy_to_host(mesh(tensor->device).mesh_command_queue(), value(tensor), static_cast<std::byte*>(bytes));
  });
}

tt_tensor* tt_view(const tt_tensor* x, tt_shape shape) {
  return produce(x->device, [&] {
    const auto whole_tiles = [](uint32_t size) { return (size + kTile - 1) / kTile * kTile; };
    const auto [a, b, rows, cols] = shape.dims;
    const metal::Shape logical({a, b, rows, cols}), padded({a, b, whole_tiles(rows), whole_tiles(cols)});
    if (value(x).layout() != metal::Layout::TILE || padded.volume() != value(x).physical_volume()) {
      throw std::invalid_argument("a view must have the tiles of its tensor");
    }
    return ttnn::experimental::view(value(x), logical, padded);
  });
}

tt_tensor* tt_untilize(const tt_tensor* x) {
  return produce(x->device, [&] { return ttnn::untilize(value(x)); });
}

tt_tensor* tt_slice_rows(const tt_tensor* x, uint32_t start, uint32_t end) {
  return produce(x->device, [&] {
    const ttsl::SmallVector<uint32_t> begins{0, 0, start, 0}, ends{1, 1, end, value(x).logical_shape()[-1]};
    return ttnn::slice(value(x), begins, ends, ttsl::SmallVector<uint32_t>{1, 1, 1, 1});
  });
}

tt_tensor* tt_concat_rows(const tt_tensor* const* parts, size_t count) {
  return produce(parts[0]->device, [&] {
    std::vector<Tensor> values;
    for (size_t i = 0; i < count; i++) values.push_back(value(parts[i]));
    return ttnn::concat(values, 2);
  });
}

tt_tensor* tt_embedding(const tt_tensor* ids, const tt_tensor* table) {
  return produce(table->device, [&] {
    const Tensor rows = ttnn::embedding(value(ids), value(table), none, metal::Layout::TILE);
    const metal::Shape shape({1, 1, value(ids).logical_shape()[-1], value(table).logical_shape()[-1]});
    return ttnn::experimental::view(rows, shape, shape);
  });
}

tt_tensor* tt_add(const tt_tensor* a, const tt_tensor* b) {
  return produce(a->device,
                 [&] { return ttnn::add(value(a), value(b), none, none, none, {}, {}, {}, cores_for_tiles(a)); });
}

tt_tensor* tt_silu_and_mul(const tt_tensor* gate, const tt_tensor* up) {
  return produce(gate->device, [&] {
    const ttnn::operations::unary::EltwiseUnaryWithParam silu[] = {ttnn::operations::unary::UnaryOpType::SILU};
    return ttnn::multiply(value(gate), value(up), none, none, none, {}, silu, {}, none, cores_for_tiles(gate));
  });
}

tt_tensor* tt_matmul(const tt_tensor* a, const tt_tensor* b) {
  return produce(a->device,
                 [&] { return ttnn::matmul(value(a), value(b), false, false, none, none, none, none, kExact); });
}

tt_tensor* tt_rms_norm(const tt_tensor* x, const tt_tensor* weight, float epsilon) {
  return produce(x->device,
                 [&] { return ttnn::rms_norm(value(x), epsilon, value(weight), none, none, none, none, kExact); });
}

tt_tensor* tt_rotary_embedding(const tt_tensor* x, const tt_tensor* cos, const tt_tensor* sin) {
  return produce(x->device, [&] {
    return ttnn::experimental::rotary_embedding(value(x), value(cos), value(sin), none, none, kExact);
  });
}

tt_tensor* tt_argmax(const tt_tensor* x) {
  return produce(x->device, [&] { return ttnn::argmax(value(x), 3); });
}

bool tt_fill_pages(const tt_tensor* cache, const tt_tensor* x, const tt_tensor* pages) {
  return succeeds([&] {
    const auto table = ttnn::experimental::view(value(pages), metal::Shape({1, value(pages).logical_shape()[-1]}));
    ttnn::experimental::paged_fill_cache(value(cache), value(x), table, none, 0, none, none);
  });
}

bool tt_update_rows(const tt_tensor* cache, const tt_tensor* x, const tt_tensor* rows) {
  return succeeds([&] {
    const uint32_t count = value(x).logical_shape()[1], width = value(x).padded_shape()[-1];
    const metal::ShardSpec shards(cores_for(x->device, count), std::array<uint32_t, 2>{kTile, width});
    const metal::MemoryConfig row_per_core(metal::TensorMemoryLayout::HEIGHT_SHARDED, metal::BufferType::L1, shards);
    const auto indices = ttnn::experimental::view(value(rows), metal::Shape({count}));
    // Each core rewrites whole tiles. Sharing the cache makes them take turns, so two rows may lie in one tile.
    const bool share_cache = true;
    ttnn::experimental::paged_update_cache(value(cache), ttnn::to_memory_config(value(x), row_per_core), {}, indices,
                                           share_cache, none, 0, none, none);
  });
}

tt_tensor* tt_paged_attention(const tt_tensor* queries, const tt_tensor* keys, const tt_tensor* values,
                              const tt_tensor* pages, const tt_tensor* mask, float scale) {
  return produce(queries->device, [&] {
    const uint32_t heads = value(queries).logical_shape()[1], length = value(mask).logical_shape()[-1];
    const uint32_t chunk = std::min(length, 4 * kTile);
    const auto grid = mesh(queries->device).compute_with_storage_grid_size();
    const uint32_t most_per_head = std::clamp<uint32_t>(grid.x * grid.y / heads, 1, 16);
    const uint32_t per_head = std::min(length / chunk, most_per_head);
    const size_t cores = heads * per_head;
    const ttnn::operations::transformer::SDPAProgramConfig program{
        .compute_with_storage_grid_size = {std::min(cores, grid.x), (cores + grid.x - 1) / grid.x},
        .q_chunk_size = kTile,
        .k_chunk_size = chunk,
        .exp_approx_mode = false,
        .max_cores_per_head_batch = per_head};
    const auto table = ttnn::experimental::view(value(pages), metal::Shape({heads, length / kTile}));
    const bool is_causal = false;
    return ttnn::transformer::paged_scaled_dot_product_attention_decode(value(queries), value(keys), value(values),
                                                                        table, is_causal, value(mask), none, none,
                                                                        scale, none, none, program, kExact);
  });
}
