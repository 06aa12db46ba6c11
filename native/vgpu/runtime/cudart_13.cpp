// The runtime calls that only CUDA 13 has under these names.
#include "properties.h"

namespace vgpu {

struct DeviceProperties13 {
  char name[256];
  Uuid uuid;
  int unused_luid[3];
  size_t totalGlobalMem;
  size_t sharedMemPerBlock;
  int regsPerBlock;
  int warpSize;
  size_t memPitch;
  int maxThreadsPerBlock;
  int maxThreadsDim[3];
  int maxGridSize[3];
  size_t totalConstMem;
  int major, minor;
  size_t textureAlignment, texturePitchAlignment;
  int multiProcessorCount;
  int integrated;
  int canMapHostMemory;
  int unused_textures[39];
  size_t surfaceAlignment;
  int concurrentKernels;
  int ECCEnabled;
  int pciBusID, pciDeviceID, pciDomainID;
  int tccDriver;
  int asyncEngineCount;
  int unifiedAddressing;
  int memoryBusWidth;
  int l2CacheSize;
  int persistingL2CacheMaxSize;
  int maxThreadsPerMultiProcessor;
  int streamPrioritiesSupported;
  int globalL1CacheSupported, localL1CacheSupported;
  size_t sharedMemPerMultiprocessor;
  int regsPerMultiprocessor;
  int unused_managed[8];
  int cooperativeLaunch;
  size_t sharedMemPerBlockOptin;
  int unused_pageable[2];
  int maxBlocksPerMultiProcessor;
  int unused[79];
};

VGPU_API Status cudaGetDeviceProperties(DeviceProperties13* out, int device) {
  return read_properties(out, device);
}

VGPU_API Status cudaStreamGetCaptureInfo(Stream* stream, int* capturing, uint64_t* id,
                                         Graph** graph, const void** dependencies,
                                         const void** edges, size_t* dependency_count) {
  return DRIVER(cuStreamGetCaptureInfo_v3)(stream, capturing, id, graph, dependencies, edges,
                                           dependency_count);
}

}  // namespace vgpu
