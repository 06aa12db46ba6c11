// The one runtime call that depends on the user's wheel. vgpu/build.py makes a library of it.
#include <cuda_runtime_api.h>

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
