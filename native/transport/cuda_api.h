// CUDA's driver API as far as the transport uses it, so that building needs no toolkit.
// tests/comm/test_headers.py holds these to NVIDIA's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpupath::cuda {

constexpr int CU_STREAM_NON_BLOCKING = 1;
constexpr int CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1;
constexpr int CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9;
constexpr int CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1;
constexpr int CU_MEM_ALLOCATION_TYPE_PINNED = 1;
constexpr int CU_MEM_LOCATION_TYPE_DEVICE = 1;
constexpr int CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3;
constexpr int CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0;
constexpr int CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100;

struct CUipcMemHandle {
  char reserved[64];
};

struct CUmemLocation {
  int type;
  int id;
};

struct CUmemAllocationProp {
  int type;
  int requestedHandleTypes;
  CUmemLocation location;
  void* win32HandleMetaData;
  struct {
    unsigned char compressionType;
    unsigned char gpuDirectRDMACapable;
    unsigned short usage;
    unsigned char reserved[4];
  } allocFlags;
};

struct CUmemAccessDesc {
  CUmemLocation location;
  int flags;
};

// Only their types are used. A CUdeviceptr is given as a pointer, which is passed alike.
int cuInit(unsigned flags);
int cuGetErrorName(int status, const char** name);
int cuDeviceGetCount(int* count);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxGetCurrent(void** context);
int cuCtxSetCurrent(void* context);
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamSynchronize(void* stream);
int cuPointerGetAttribute(void* value, int attribute, const void* pointer);
int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream);
int cuMemAlloc_v2(char** pointer, size_t bytes);
int cuMemFree_v2(void* pointer);
int cuMemGetAddressRange_v2(char** base, size_t* bytes, void* pointer);
int cuMemGetHandleForAddressRange(void* handle, void* pointer, size_t bytes, int type,
                                  uint64_t flags);
int cuFlushGPUDirectRDMAWrites(int target, int scope);
int cuIpcGetMemHandle(CUipcMemHandle* handle, void* pointer);
int cuIpcOpenMemHandle_v2(char** pointer, CUipcMemHandle handle, unsigned flags);
int cuIpcCloseMemHandle(void* pointer);
int cuMemCreate(uint64_t* handle, size_t bytes, const CUmemAllocationProp* properties,
                uint64_t flags);
int cuMemRelease(uint64_t handle);
int cuMemAddressReserve(char** pointer, size_t bytes, size_t alignment, void* hint, uint64_t flags);
int cuMemAddressFree(void* pointer, size_t bytes);
int cuMemMap(void* pointer, size_t bytes, size_t offset, uint64_t handle, uint64_t flags);
int cuMemUnmap(void* pointer, size_t bytes);
int cuMemSetAccess(void* pointer, size_t bytes, const CUmemAccessDesc* access, size_t count);
int cuModuleLoadData(void** module, const void* image);
int cuModuleGetFunction(void** function, void* module, const char* name);
int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra);

// Only the virtual GPU has this.
int gpupath_run_on_host(void* function, void (*twin)(void** arguments));

}  // namespace gpupath::cuda
