// Calls into libibverbs, which is loaded on first use.
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <memory>
#include <span>

#include "basics.h"

namespace gpupath::transport {

template <typename Function>
Function* find_verb(const char* name) {
  static void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
  if (library == nullptr) throw Error("libibverbs is missing; install rdma-core");
  void* function = dlsym(library, name);
  if (function == nullptr) throw Error(std::string("libibverbs lacks ") + name + "; upgrade it");
  return reinterpret_cast<Function*>(function);
}

#define VERB(name) find_verb<decltype(name)>(#name)

template <typename Object>
using Owned = std::unique_ptr<Object, int (*)(Object*)>;

template <typename Object>
Owned<Object> own(Object* object, int (*destroy)(Object*), std::string_view what) {
  checked(object != nullptr ? 0 : -1, what);
  return {object, destroy};
}

inline void succeed(int error, std::string_view call) {
  if (error != 0) throw Error(std::string(call) + ": " + std::strerror(error));
}

inline Owned<ibv_context> open_device(const std::string& name) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(
      VERB(ibv_get_device_list)(&count), VERB(ibv_free_device_list));
  for (ibv_device* device : std::span(devices.get(), count)) {
    if (name != device->name) continue;
    return own(VERB(ibv_open_device)(device), VERB(ibv_close_device), "opening " + name);
  }
  throw Error("there is no RDMA device " + name + "; `ibv_devices` lists them");
}

}  // namespace gpupath::transport
