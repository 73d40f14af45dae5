// Kernels and cuBLAS. A launch takes the host's time and does nothing else.
#include "runtime.h"

using namespace sim;

HANDLE(__cudaRegisterFatBinary)
HANDLE(__cudaGetKernel)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleLoad)
HANDLE(cuModuleGetFunction)
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaUnregisterFatBinary)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
NOTHING(cudaFuncSetAttribute)
NOTHING(cuFuncSetAttribute)
NOTHING(cuFuncSetCacheConfig)
NOTHING(cuModuleUnload)
NOTHING(cuTensorMapEncodeTiled)
NOTHING(cuModuleLoadDataEx)
NOTHING(cuLinkAddData_v2)
NOTHING(cuLinkComplete)
NOTHING(cuLinkCreate_v2)
NOTHING(cudaKernelSetAttributeForDevice)
NOTHING(cuOccupancyMaxActiveClusters)
NOTHING(cuTensorMapEncodeIm2col)
KERNEL(__cudaLaunchKernel)
KERNEL(cudaLaunchKernel)
KERNEL(cudaLaunchKernelExC)
KERNEL(cuLaunchKernel)
KERNEL(cuLaunchKernelEx)
KERNEL(cuLaunchCooperativeKernel)

API(cuFuncGetAttribute, int* value, int which) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

API(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 90;
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  return 0;
}

API(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* blocks) { return *blocks = 2, 0; }
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks) { return *blocks = 2, 0; }

HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetStream_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasGetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasGetPointerMode_v2)
NOTHING(cublasSetSmCountTarget)
KERNEL(cublasGemmEx)
KERNEL(cublasGemmStridedBatchedEx)
KERNEL(cublasSgemmEx)
KERNEL(cublasLtMatmul)
KERNEL(cublasDotEx)
KERNEL(cublasSgemm_v2)
KERNEL(cublasSgemmStridedBatched)
KERNEL(cublasSgemv_v2)
KERNEL(cublasSdot_v2)
KERNEL(cublasDgemm_v2)
KERNEL(cublasDgemmStridedBatched)
KERNEL(cublasDgemv_v2)
KERNEL(cublasDdot_v2)

// Torch zeroes the result beforehand, and nothing here reads it.
API(cublasLtMatmulAlgoGetHeuristic, Any, Any, Any, Any, Any, Any, Any, int, Any, int* count) {
  return *count = 1, 0;
}
