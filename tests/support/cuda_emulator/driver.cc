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
#include <map>
#include <mutex>
#include <string>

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
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8 : 9;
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
  *function = (CUfunction)dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void**) {
  unsigned grid[] = {c->gridDimX, c->gridDimY, c->gridDimZ};
  unsigned block[] = {c->blockDimX, c->blockDimY, c->blockDimZ};
  unsigned threads = block[0] * block[1] * block[2];
  if (!(grid[0] && grid[1] && grid[2] && threads) || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  std::lock_guard<std::mutex> lock(mutex);
  using Launch = bool(unsigned*, unsigned*, void**, bool (*)(const void*, size_t));
  bool valid = ((Launch*)function)(grid, block, arguments, on_device);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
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
                            cudaStream_t) {
  std::lock_guard<std::mutex> lock(mutex);
  if (on_device(to, size) != (kind != cudaMemcpyDeviceToHost)) return cudaErrorInvalidValue;
  if (on_device(from, size) != (kind != cudaMemcpyHostToDevice)) return cudaErrorInvalidValue;
  memcpy(to, from, size);
  return cudaSuccess;
}
}
