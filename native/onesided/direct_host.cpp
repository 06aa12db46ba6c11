// Sets up NCCL for the direct backend. comm/direct.py compiles this against the headers of the
// user's NCCL, whose records change from one release to the next. Each returns NCCL's status.
#include <dlfcn.h>
#include <nccl.h>
#include <nccl_device/impl/comm__types.h>

#define NCCL(name, ...) reinterpret_cast<decltype(&name)>(dlsym(library, #name))(__VA_ARGS__)

extern "C" {

size_t gpupath_device_comm_bytes() { return sizeof(ncclDevComm); }

int gpupath_join(void* library, const ncclUniqueId* id, int rank, int size, ncclComm_t* comm,
                 bool* has_gin, bool* drives_nic) {
  if (const int status = NCCL(ncclCommInitRank, comm, size, *id, rank)) return status;
  ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  const int status = NCCL(ncclCommQueryProperties, *comm, &properties);
  *has_gin = properties.deviceApiSupport && properties.ginType != NCCL_GIN_TYPE_NONE;
  *drives_nic = *has_gin && properties.ginType == NCCL_GIN_TYPE_GDAKI;
  return status;
}

int gpupath_make_device_comm(void* library, ncclComm_t comm, int contexts, int signals,
                             int counters, ncclDevComm* made) {
  ncclDevCommRequirements wishes = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  wishes.ginContextCount = contexts;
  wishes.ginSignalCount = signals;
  wishes.ginCounterCount = counters;
  wishes.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  return NCCL(ncclDevCommCreate, comm, &wishes, made);
}

int gpupath_add_window(void* library, ncclComm_t comm, void* base, size_t bytes,
                       ncclWindow_t* window) {
  return NCCL(ncclCommWindowRegister, comm, base, bytes, window, NCCL_WIN_COLL_SYMMETRIC);
}
}
