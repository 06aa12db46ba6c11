// CUDA 13's runtime structures, under the field names of driver_types.h.
#pragma once

#include "../driver_api.h"

namespace vgpu {

struct Dim3 {
  unsigned x, y, z;
};

struct RuntimeLaunchConfig {
  Dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  Stream* stream;
  void* attrs;
  unsigned numAttrs;
};

struct PointerAttributes {
  int type;
  int device;
  const void* devicePointer;
  const void* hostPointer;
  long unused[8];
};

struct FunctionAttributes {
  size_t sharedSizeBytes, constSizeBytes, localSizeBytes;
  int maxThreadsPerBlock;
  int numRegs;
  int ptxVersion;
  int binaryVersion;
  int cacheModeCA;
  int maxDynamicSharedSizeBytes;
  int unused[23];
};

struct DeviceProperties {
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

}  // namespace vgpu
