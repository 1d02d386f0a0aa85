#include "shim.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

// `cmake --install` leaves out many of TT-NN's headers: tests/sdk.rs holds these to the ones that it copies.
#include <tt-metalium/allocator.hpp>
#include <tt-metalium/distributed.hpp>
#include <tt-metalium/host_api.hpp>
#include <tt-metalium/work_split.hpp>
#include <ttnn/core.hpp>
#include <ttnn/device.hpp>
#include <ttnn/operations/copy/typecast/typecast.hpp>
#include <ttnn/operations/data_movement/untilize/untilize.hpp>
#include <ttnn/operations/embedding/embedding.hpp>
#include <ttnn/operations/experimental/reshape/view.hpp>
#include <ttnn/operations/matmul/matmul.hpp>
#include <ttnn/operations/normalization/layernorm/layernorm.hpp>
#include <ttnn/operations/trace.hpp>
#include <ttnn/tensor/tensor.hpp>
#include <ttnn/tensor/tensor_ops.hpp>

namespace metal = tt::tt_metal;
namespace traces = ttnn::operations::trace;
using ttnn::Tensor;

struct tt_program {
  tt_device* device;
  std::optional<metal::distributed::MeshWorkload> workload;
  std::vector<metal::KernelHandle> kernels;
  bool has_arguments = false;
};

struct tt_device {
  std::shared_ptr<metal::distributed::MeshDevice> mesh;
  std::unordered_set<tt_tensor*> tensors;
  std::list<tt_program> programs;
  std::unordered_set<uint32_t> traces;
  // What the writes that nothing has waited for yet copy from.
  std::list<std::vector<std::byte>> unsent;
  int saved_stdout = -1;
};

struct tt_tensor {
  tt_device* device;
  std::optional<Tensor> value;
};

namespace {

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

// Copies take no region: under slow dispatch, TT-Metal adds its offset to the host's pointer too.
void expect_size(const Tensor& tensor, size_t count) {
  if (count != tensor.physical_volume() * tensor.element_size()) {
    throw std::invalid_argument("a copy must have the size of its tensor");
  }
}

void finish(tt_device* device) {
  metal::distributed::Finish(mesh(device).mesh_command_queue());
  device->unsent.clear();
}

metal::DataType data_type(tt_format format) {
  switch (format) {
    case TT_BFP8_TILES: return metal::DataType::BFLOAT8_B;
    case TT_F32_TILES: return metal::DataType::FLOAT32;
    case TT_UINT32_ROWS: return metal::DataType::UINT32;
    default: return metal::DataType::BFLOAT16;
  }
}

// The same tiles, of which only `rows` and `cols` count. Nothing runs.
Tensor corner(const Tensor& x, uint32_t rows, uint32_t cols) {
  return ttnn::experimental::view(x, metal::Shape({1, 1, rows, cols}), x.padded_shape());
}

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

tt_device* tt_open(int index, size_t trace_bytes) {
  const int saved = divert_stdout();
  tt_device* device = guarded([&] {
    auto opened = std::make_unique<tt_device>();
    opened->mesh = ttnn::open_mesh_device(index, DEFAULT_L1_SMALL_SIZE, trace_bytes);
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
  const bool finished = succeeds([&] { finish(device); });
  const bool closed = succeeds([&] {
    const auto closing = std::move(device->mesh);
    for (uint32_t trace : device->traces) traces::release_trace(closing.get(), ttnn::MeshTraceId(trace));
    for (tt_program& program : device->programs) program.workload.reset();
    for (tt_tensor* tensor : device->tensors) tensor->value.reset();
    ttnn::close_device(*closing);
  });
  restore_stdout(device->saved_stdout);
  return finished && closed;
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
    const auto& allocator = chip.allocator();
    const auto dram = metal::BufferType::DRAM;
    info->dram_bytes = allocator->get_bank_size(dram) * allocator->get_num_banks(dram);
  });
}

bool tt_count_programs(tt_device* device, size_t* count) {
  return succeeds([&] { *count = mesh(device).num_program_cache_entries() + device->programs.size(); });
}

// TT-NN numbers each program that it launches, however many one of its calls takes.
size_t tt_count_launches(void) { return ttnn::CoreIDs::instance().get_device_operation_id(); }

bool tt_synchronize(tt_device* device) {
  return succeeds([&] { finish(device); });
}

tt_tensor* tt_allocate(tt_device* device, tt_format format, uint32_t rows, uint32_t cols) {
  return produce(device, [&] {
    const bool is_rows = format == TT_BF16_ROWS || format == TT_UINT32_ROWS;
    const metal::PageConfig pages(is_rows ? metal::Layout::ROW_MAJOR : metal::Layout::TILE);
    const metal::TensorSpec spec(metal::Shape({1, 1, rows, cols}), metal::TensorLayout(data_type(format), pages, {}));
    return ttnn::create_device_tensor(spec, &mesh(device));
  });
}

void tt_free_tensor(tt_tensor* tensor) {
  tensor->device->tensors.erase(tensor);
  delete tensor;
}

bool tt_address(const tt_tensor* tensor, uint32_t* address) {
  return succeeds([&] { *address = value(tensor).buffer()->address(); });
}

bool tt_write(const tt_tensor* tensor, const void* bytes, size_t count) {
  return succeeds([&] {
    Tensor target = value(tensor);
    expect_size(target, count);
    // A step's inputs are few and small. They go from a copy, so that the host need not wait for each.
    auto& unsent = tensor->device->unsent;
    const bool waits = count > 64 << 10 || unsent.size() >= 64;
    auto source = static_cast<const std::byte*>(bytes);
    if (!waits) source = unsent.emplace_back(source, source + count).data();
    ttnn::copy_to_device(mesh(tensor->device).mesh_command_queue(), source, target);
    if (waits) finish(tensor->device);
  });
}

bool tt_read(const tt_tensor* tensor, void* bytes, size_t count) {
  return succeeds([&] {
    expect_size(value(tensor), count);
    ttnn::copy_to_host(mesh(tensor->device).mesh_command_queue(), value(tensor), static_cast<std::byte*>(bytes));
    tensor->device->unsent.clear();
  });
}

tt_tensor* tt_untilize(const tt_tensor* x) {
  return produce(x->device, [&] { return ttnn::untilize(value(x)); });
}

tt_tensor* tt_to_bfp8(const tt_tensor* x) {
  return produce(x->device, [&] { return ttnn::typecast(value(x), metal::DataType::BFLOAT8_B); });
}

tt_tensor* tt_embedding(const tt_tensor* ids, const tt_tensor* table) {
  return produce(table->device, [&] {
    const Tensor rows = ttnn::embedding(value(ids), value(table), none, metal::Layout::TILE);
    const metal::Shape shape({1, 1, value(ids).logical_shape()[-1], value(table).logical_shape()[-1]});
    return ttnn::experimental::view(rows, shape, shape);
  });
}

bool tt_matmul(const tt_tensor* a, const tt_tensor* b, const tt_tensor* out) {
  return succeeds(
      [&] { ttnn::matmul(value(a), value(b), false, false, none, none, none, none, kExact, none, none, value(out)); });
}

tt_tensor* tt_layer_norm(const tt_tensor* x, uint32_t cols, const tt_tensor* weight, const tt_tensor* bias,
                         float epsilon) {
  return produce(x->device, [&] {
    const auto shape = value(x).padded_shape();
    const Tensor out = ttnn::layer_norm(corner(value(x), shape[-2], cols), epsilon, corner(value(weight), 1, cols),
                                        corner(value(bias), 1, cols), none, none, none, kExact);
    return corner(out, shape[-2], shape[-1]);
  });
}

tt_program* tt_build(tt_device* device, const char* const sources[3], const tt_circular_buffer* buffers, size_t count,
                     uint32_t cores) {
  return guarded([&] {
    const auto grid = mesh(device).compute_with_storage_grid_size();
    const auto core_set = metal::num_cores_to_corerangeset(cores, grid, true);
    metal::Program program = metal::CreateProgram();
    metal::ComputeConfig compute{.math_fidelity = kExact.math_fidelity, .fp32_dest_acc_en = true};
    compute.unpack_to_dest_mode.resize(NUM_CIRCULAR_BUFFERS, metal::UnpackToDestMode::Default);
    for (uint8_t index = 0; index < count; index++) {
      const auto format = metal::datatype_to_dataformat_converter(data_type(buffers[index].format));
      metal::CircularBufferConfig buffer(buffers[index].tiles * tt::tile_size(format), {{index, format}});
      metal::CreateCircularBuffer(program, core_set, buffer.set_page_size(index, tt::tile_size(format)));
      if (buffers[index].keeps_f32) compute.unpack_to_dest_mode[index] = metal::UnpackToDestMode::UnpackToDestFp32;
    }

    std::vector kernels{metal::CreateKernelFromString(program, sources[0], core_set, metal::ReaderDataMovementConfig()),
                        metal::CreateKernelFromString(program, sources[1], core_set, metal::WriterDataMovementConfig())};
    if (sources[2]) kernels.push_back(metal::CreateKernelFromString(program, sources[2], core_set, compute));
    for (const auto kernel : kernels) {
      for (uint32_t core = 0; core < cores; core++) {
        metal::SetRuntimeArgs(program, kernel, metal::CoreCoord(core % grid.x, core / grid.x), {core});
      }
    }
    metal::distributed::MeshWorkload workload;
    workload.add_program(metal::distributed::MeshCoordinateRange(mesh(device).shape()), std::move(program));
    return &device->programs.emplace_back(device, std::move(workload), std::move(kernels));
  });
}

bool tt_launch(tt_program* program, const tt_arguments arguments[3]) {
  return succeeds([&] {
    auto& queue = mesh(program->device).mesh_command_queue();
    metal::Program& built = program->workload->get_programs().begin()->second;
    for (size_t i = 0; i < program->kernels.size(); i++) {
      const auto [words, count] = arguments[i];
      if (!program->has_arguments) {
        metal::SetCommonRuntimeArgs(built, program->kernels[i], ttsl::Span<const uint32_t>(words, count));
        continue;
      }
      auto& known = metal::GetCommonRuntimeArgs(built, program->kernels[i]);
      if (known.size() != count) throw std::invalid_argument("a kernel must get as many arguments at each launch");
      std::copy_n(words, count, known.data());
    }
    program->has_arguments = true;
    built.set_runtime_id(ttnn::CoreIDs::instance().fetch_and_increment_device_operation_id());
    metal::distributed::EnqueueMeshWorkload(queue, *program->workload, false);
  });
}

bool tt_begin_trace(tt_device* device, uint32_t* trace) {
  return succeeds([&] { device->traces.insert(*trace = *traces::begin_trace_capture(&mesh(device), none)); });
}

bool tt_end_trace(tt_device* device, uint32_t trace) {
  return succeeds([&] { traces::end_trace_capture(&mesh(device), ttnn::MeshTraceId(trace), none); });
}

bool tt_execute_trace(tt_device* device, uint32_t trace) {
  return succeeds([&] { traces::execute_trace(&mesh(device), ttnn::MeshTraceId(trace), none, false); });
}

bool tt_release_trace(tt_device* device, uint32_t trace) {
  return succeeds([&] {
    finish(device);
    device->traces.erase(trace);
    traces::release_trace(&mesh(device), ttnn::MeshTraceId(trace));
  });
}
