#include "driver.h"

#include <dlfcn.h>

namespace gpupath::share {

void* driver_symbol(const char* name) {
  const char* file =
      std::string_view(name).starts_with("nvml") ? "libnvidia-ml.so.1" : "libcuda.so.1";
  void* library = dlopen(file, RTLD_LAZY);
  return library != nullptr ? real_dlsym(library, name) : nullptr;
}

std::string describe(const char* call, Status status) {
  const char* name = nullptr;
  REAL(cuGetErrorName, status, &name);
  return std::string(call) + ": " + (name != nullptr ? name : std::to_string(status));
}

InContext::InContext(void* context) {
  REAL(cuCtxGetCurrent, &before_);
  REAL(cuCtxSetCurrent, context);
}

InContext::~InContext() { REAL(cuCtxSetCurrent, before_); }

}  // namespace gpupath::share
