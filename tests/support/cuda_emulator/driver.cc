// Stands in for NVIDIA's driver and runtime, as far as TVM and modelbay call them. Preload it.
// A "binary" is the shared library that `nvcc` in this folder made. New memory holds NaNs, and
// ends at a page that cannot be touched.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {
long setting(const char* name, long usual) {
  const char* text = getenv(name);
  return text ? atol(text) : usual;
}
size_t capacity() { return setting("EMULATED_CUDA_MEMORY", 1 << 28); }
size_t mapped(size_t size) { return (size + 4095) / 4096 * 4096; }

auto& sizes = *new std::map<char*, size_t>;
std::mutex mutex;
size_t used = 0;

bool on_device(const void* start, size_t size) {
  auto next = sizes.upper_bound((char*)start);
  if (next == sizes.begin()) return false;
  --next;
  return (char*)start + size <= next->first + next->second;
}

struct Kernel {
  bool (*launch)(unsigned*, unsigned*, void**, bool (*)(const void*, size_t));
  const size_t* sizes;  // Of its parameters, and then 0.
};
using Work = std::function<CUresult()>;
using Graph = std::vector<Work>;
struct Stream { Graph* capture; };
}  // namespace

extern "C" {
// For tests: launches of graphs, those of kernels outside graphs, copies to the card and from it.
long emulated_counts[4];
}

namespace {
CUresult submit(CUstream stream, Work work) {
  if (stream && ((Stream*)stream)->capture) return ((Stream*)stream)->capture->push_back(work), CUDA_SUCCESS;
  std::lock_guard<std::mutex> lock(mutex);
  return work();
}
CUresult copy(void* to, const void* from, size_t size, bool up, bool down, CUstream stream) {
  return submit(stream, [=] {
    if (on_device(to, size) == down || on_device(from, size) == up) return CUDA_ERROR_INVALID_VALUE;
    emulated_counts[2] += up, emulated_counts[3] += down;
    return memcpy(to, from, size), CUDA_SUCCESS;
  });
}
}  // namespace

extern "C" {
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  return *version = setting("EMULATED_CUDA_DRIVER", 13000), CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return *size = capacity(), CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Emulated"), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "EMULATED", CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  size_t size = *(const size_t*)image;
  int file = memfd_create("kernels", 0);  // It stays open, so that the next has another name.
  if (write(file, (const char*)image + 8, size) != (ssize_t)size) return CUDA_ERROR_INVALID_IMAGE;
  *module = (CUmodule)dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto find = [&](std::string prefix) { return dlsym(module, (prefix + name).c_str()); };
  *function = (CUfunction) new Kernel{(decltype(Kernel::launch))find("launch_"), (size_t*)find("sizes_")};
  return find("launch_") ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void**) {
  unsigned grid[] = {c->gridDimX, c->gridDimY, c->gridDimZ};
  unsigned block[] = {c->blockDimX, c->blockDimY, c->blockDimZ};
  unsigned threads = block[0] * block[1] * block[2];
  if (!(grid[0] && grid[1] && grid[2] && threads) || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  Kernel kernel = *(Kernel*)function;
  std::vector<size_t> values;
  for (int n = 0; kernel.sizes[n]; n++) memcpy(&values.emplace_back(), arguments[n], kernel.sizes[n]);
  emulated_counts[1] += !c->hStream;
  return submit(c->hStream, [=]() mutable {
    std::vector<void*> places;
    for (auto& value : values) places.push_back(&value);
    return kernel.launch(grid, block, places.data(), on_device) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return *stream = (CUstream) new Stream{}, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { return delete (Stream*)stream, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return ((Stream*)stream)->capture = new Graph, CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = (CUgraph)((Stream*)stream)->capture;
  return ((Stream*)stream)->capture = nullptr, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  return *made = (CUgraphExec) new Graph(*(Graph*)graph), CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return delete (Graph*)graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete (Graph*)graph, CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  emulated_counts[0]++;
  for (auto& work : *(Graph*)graph)
    if (CUresult status = submit(stream, work)) return status;
  return CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void** start, size_t size) { return *start = malloc(size), CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* start) { return free(start), CUDA_SUCCESS; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return copy((void*)to, from, size, true, false, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, (void*)from, size, false, true, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy((void*)to, (void*)from, size, false, false, stream);
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** text) { return cuGetErrorName(result, text); }
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* number) { return *number = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int number) { return number ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  *free = used < *total ? *total - used : 0;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** start, size_t size) {
  std::lock_guard<std::mutex> lock(mutex);
  if (used + size > capacity()) return cudaErrorMemoryAllocation;
  char* first = (char*)mmap(0, mapped(size) + 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memset(first, 0xFF, mapped(size));
  mprotect(first + mapped(size), 4096, PROT_NONE);
  *start = first + (mapped(size) - size) / 256 * 256;
  used += sizes[(char*)*start] = size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* start) {
  std::lock_guard<std::mutex> lock(mutex);
  auto found = sizes.find((char*)start);
  if (found == sizes.end()) return cudaErrorInvalidValue;
  munmap((void*)((size_t)start / 4096 * 4096), mapped(found->second) + 4096);
  used -= found->second;
  sizes.erase(found);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  return copy(to, from, size, up, down, stream) ? cudaErrorInvalidValue : cudaSuccess;
}
}
