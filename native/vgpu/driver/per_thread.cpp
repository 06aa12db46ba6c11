// The calls of programs that are built with a default stream for each thread.
#include "../driver_api.h"
#include "streams.h"

namespace vgpu {
namespace {

Stream* own(Stream* stream) { return stream != nullptr ? stream : per_thread_stream(); }

}  // namespace

VGPU_API Status cuLaunchKernel_ptsz(Function* function, unsigned, unsigned, unsigned, unsigned,
                                    unsigned, unsigned, unsigned, Stream* stream, void** arguments,
                                    void** extra) {
  return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, own(stream), arguments, extra);
}

VGPU_API Status cuMemcpyAsync_ptsz(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyAsync(to, from, bytes, own(stream));
}

VGPU_API Status cuMemsetD8Async_ptsz(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return cuMemsetD8Async(to, value, bytes, own(stream));
}

VGPU_API Status cuStreamSynchronize_ptsz(Stream* stream) {
  return cuStreamSynchronize(own(stream));
}

}  // namespace vgpu
