// The devices: how many there are, what they are, and which have a context.
#include <dlfcn.h>

#include <atomic>
#include <cstring>

#include "runtime.h"

using namespace sim;

namespace {

const int kDevices = setting("SIM_DEVICES", 1);
std::atomic<long> contexts = 0;

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 233472;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

int succeed() { return 0; }

}  // namespace

long sim_contexts() { return contexts; }

API(cudaGetDeviceCount, int* count) { return *count = kDevices, 0; }
API(nvmlDeviceGetCount_v2, int* count) { return *count = kDevices, 0; }
API(cudaGetDevice, int* device) { return *device = current_device, 0; }
API(cuDeviceGet, int* device, int index) { return *device = index, 0; }

// Since CUDA 12, this opens the device's context.
API(cudaSetDevice, int device) {
  if (device < 0 || device >= kDevices) return last_error = cudaErrorInvalidDevice;
  current_device = device;
  contexts |= 1L << device;
  return 0;
}

API(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = kDevices == 1 || (contexts >> device & 1);
  return 0;
}

API(cuCtxGetCurrent, void** context) { return *context = &contexts, 0; }
API(cuDevicePrimaryCtxRetain, void** context) { return *context = &contexts, 0; }
API(cuCtxGetLimit, size_t* value) { return *value = 0; }
NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSetLimit)
NOTHING(cuCtxGetDevice)

API(cudaDriverGetVersion, int* version) { return *version = CUDART_VERSION, 0; }
API(cuDriverGetVersion, int* version) { return *version = CUDART_VERSION, 0; }
API(cudaRuntimeGetVersion, int* version) { return *version = CUDART_VERSION, 0; }

API(cudaGetLastError) {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
API(cudaPeekAtLastError) { return last_error; }
API(cuGetErrorString, int, const char** text) { return *text = "simulated driver error", 0; }

API(cudaDeviceGetAttribute, int* value, int which) { return *value = attribute(which), 0; }
API(cuDeviceGetAttribute, int* value, int which) { return *value = attribute(which), 0; }
API(cudaDeviceGetStreamPriorityRange, int* least, int* most) { return *least = 0, *most = -5, 0; }

API(cudaGetDeviceProperties, cudaDeviceProp* p) {
  *p = {};
  strcpy(p->name, "Simulated H100");
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->totalGlobalMem = kCapacity;
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = p->maxThreadsPerBlock;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->l2CacheSize = 50 << 20;
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->unifiedAddressing = p->cooperativeLaunch = 1;
  return 0;
}

API(cudaGetDriverEntryPointByVersion, const char* name, void** function, unsigned,
    unsigned long long, int* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (status) *status = 0;
  return 0;
}

// NVML, which expandable segments and torch's messages ask.
API(nvmlDeviceGetHandleByPciBusId_v2, Any, void** handle) { return *handle = &contexts, 0; }
API(nvmlDeviceGetComputeRunningProcesses, Any, unsigned* count) { return *count = 0; }
NOTHING(nvmlInit)
NOTHING(nvmlInit_v2)
NOTHING(nvmlDeviceGetGpuFabricInfoV)
NOTHING(nvmlSystemGetCudaDriverVersion_v2)
NOTHING(nvmlDeviceGetNvLinkRemoteDeviceType)
NOTHING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
