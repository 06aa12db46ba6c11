// The runtime's structures that CUDA 12 and 13 share, under the field names of driver_types.h.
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

// Only the start of it: CUDA 13 adds padding.
struct PointerAttributesHead {
  int type;
  int device;
  const void* devicePointer;
  const void* hostPointer;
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

}  // namespace vgpu
