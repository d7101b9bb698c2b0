// A Caffe-style grouped convolution. The layer is written once, with plain pointers, and runs on the
// CPU and on OpenCL. There it uses the runtime's own context, queue and weights, and calls CLBlast.
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast.h>

#include <cmath>
#include <cstdio>
#include <vaddr.hpp>
#include <vector>

constexpr int kImages = 2, kGroups = 3, kChannels = 6, kOutputs = 9, kSide = 7, kWindow = 3;
constexpr int kOutSide = kSide - kWindow + 1, kPixels = kOutSide * kOutSide;
constexpr int kGroupOutputs = kOutputs / kGroups, kDepth = kChannels / kGroups * kWindow * kWindow;

// The two routines that a runtime has for each backend.
struct Math {
  vaddr::stream stream;
  vaddr::kernel im2col;
  void (*gemm)(const vaddr::stream&, int m, int n, int k, const float* a, const float* b, float* c);
};

// The layer, as it would be written for CUDA.
static void forward(const Math& math, const float* bottom, const float* weights, float* columns, float* top) {
  const int weight_offset = kGroupOutputs * kDepth, column_offset = kDepth * kPixels;
  const int top_offset = kGroupOutputs * kPixels;
  for (int n = 0; n < kImages; ++n) {
    const float* image = bottom + n * kChannels * kSide * kSide;
    math.stream.launch(math.im2col, kGroups * column_offset, kSide, kWindow, image, columns);
    for (int g = 0; g < kGroups; ++g) {
      math.gemm(math.stream, kGroupOutputs, kPixels, kDepth, weights + g * weight_offset, columns + g * column_offset,
                top + (n * kGroups + g) * top_offset);
    }
  }
}

static const char* const kIm2col = R"(
kernel void im2col(int side, int window, global const float* image, global float* columns) {
  int i = get_global_id(0), out = side - window + 1, x = i % out, y = i / out % out, row = i / out / out;
  columns[i] = image[(row / window / window * side + y + row / window % window) * side + x + row % window];
})";

static void host_im2col(const vaddr::grid& grid, int side, int window, const float* image, float* columns) {
  for (int i = 0, out = side - window + 1; i < static_cast<int>(grid.items()); ++i) {
    const int x = i % out, y = i / out % out, row = i / out / out;
    columns[i] = image[(row / window / window * side + y + row / window % window) * side + x + row % window];
  }
}

static void clblast_gemm(const vaddr::stream& stream, int m, int n, int k, const float* a, const float* b, float* c) {
  const auto pa = stream.pin(a, m * k, vaddr::access::read), pb = stream.pin(b, k * n, vaddr::access::read);
  const auto pc = stream.pin(c, m * n, vaddr::access::write);
  auto queue = pc.queue<cl_command_queue>();
  const auto plain = clblast::Transpose::kNo;
  const auto status = clblast::Gemm(clblast::Layout::kRowMajor, plain, plain, m, n, k, 1.0f,  //
                                    pa.buffer<cl_mem>(), pa.offset_elements(), k, pb.buffer<cl_mem>(), pb.offset_elements(), n,  //
                                    0.0f, pc.buffer<cl_mem>(), pc.offset_elements(), n, &queue);
  if (status != clblast::StatusCode::kSuccess) throw std::runtime_error("CLBlast failed");
}

// On the CPU an address is the pointer, so any BLAS could stand here.
static void host_gemm(const vaddr::stream& stream, int m, int n, int k, const float* a, const float* b, float* c) {
  const auto pins = {stream.pin(a, m * k, vaddr::access::read), stream.pin(b, k * n, vaddr::access::read),
                     stream.pin(c, m * n, vaddr::access::write)};
  stream.sync();
  for (int i = 0; i < m * n; ++i) {
    c[i] = 0;
    for (int j = 0; j < k; ++j) c[i] += a[i / n * k + j] * b[j * n + i % n];
  }
}

static std::vector<float> pattern(int count) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = std::sin(0.7f * i + count);
  return values;
}

// Runs the layer, and compares every output with the definition of a convolution.
static bool run(const Math& math, const float* weights, const std::vector<float>& host_weights) {
  const auto input = pattern(kImages * kChannels * kSide * kSide);
  const auto bottom = math.stream.upload(input);
  const auto columns = math.stream.allocate<float>(kGroups * kDepth * kPixels);
  const auto top = math.stream.allocate<float>(kImages * kOutputs * kPixels);
  forward(math, bottom.get(), weights, columns.get(), top.get());

  const auto found = math.stream.read_vector(top.get(), top.size());
  int wrong = 0;
  for (int i = 0; i < static_cast<int>(found.size()); ++i) {
    const int x = i % kOutSide, y = i % kPixels / kOutSide, output = i / kPixels % kOutputs;
    const int first_channel = i / kPixels / kOutputs * kChannels + output / kGroupOutputs * (kChannels / kGroups);
    float expected = 0;
    for (int w = 0; w < kDepth; ++w) {
      const int channel = first_channel + w / (kWindow * kWindow);
      expected += host_weights[output * kDepth + w] * input[(channel * kSide + y + w / kWindow % kWindow) * kSide + x + w % kWindow];
    }
    wrong += !(std::abs(found[i] - expected) < 1e-4f);
  }
  std::printf("%s: %d of %zu outputs wrong\n", math.stream.device().properties().name, wrong, found.size());
  return wrong == 0;
}

static bool run_on_cpu(std::vector<float> weights) {
  const vaddr::device device("cpu");
  const auto adopted = device.adopt_host(weights.data(), weights.size());
  return run({device.create_stream(), device.host_kernel("im2col", host_im2col), host_gemm}, adopted.get(), weights);
}

static bool run_on_opencl(std::vector<float> weights) {
  // The objects that an existing runtime already owns.
  cl_platform_id platform;
  cl_device_id id;
  if (clGetPlatformIDs(1, &platform, nullptr) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, nullptr)) {
    throw std::runtime_error("there is no OpenCL device");
  }
  cl_context context = clCreateContext(nullptr, 1, &id, nullptr, nullptr, nullptr);
  cl_command_queue queue = clCreateCommandQueue(context, id, 0, nullptr);
  cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, weights.size() * sizeof(float), weights.data(), nullptr);

  const auto device = vaddr::device::adopt_opencl(context, id);
  const auto adopted = device.adopt_cl_mem<float>(buffer);
  const bool right = run({device.adopt_stream(queue), device.compile(kIm2col, "", "im2col"), clblast_gemm}, adopted.get(), weights);
  clblast::ClearCache();
  clReleaseMemObject(buffer);
  clReleaseCommandQueue(queue);
  clReleaseContext(context);
  return right;
}

int main() try {
  const auto weights = pattern(kOutputs * kDepth);
  return run_on_cpu(weights) && run_on_opencl(weights) ? 0 : 1;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "convolution: %s\n", failure.what());
  return 1;
}
