// Calls that queue work, wait for it, or capture it.
#include "actions.h"
#include "program.h"

namespace gpupath::share {

Status gated(const Call& call) {
  const Pass pass;
  return pass.refusal != CUDA_SUCCESS ? pass.refusal : call.forward();
}

Status blocking(const Call& call) {
  ++turnstile.waits_begun;
  const Status status = call.forward();
  ++turnstile.waits_ended;
  return status;
}

Status polling(const Call& call) {
  const Status status = call.forward();
  if (status == CUDA_ERROR_NOT_READY) {
    ++turnstile.waits_begun;
    ++turnstile.waits_ended;
  }
  return status;
}

Status begin_capture(const Call& call) {
  const Pass pass;
  if (pass.refusal != CUDA_SUCCESS) return pass.refusal;
  Program& own = program();
  Lock lock = own.monitor.lock();
  own.contexts.begin_capture(lock);
  const Status status = call.forward();
  if (status != CUDA_SUCCESS) own.contexts.end_capture();
  return status;
}

// A capture that was broken ends too, with an error. One that is ended wrongly goes on.
Status end_capture(const Call& call, void* stream) {
  const bool was_capturing = call.is_capturing(stream);
  const Status status = call.forward();
  if (was_capturing && !call.is_capturing(stream)) {
    const Lock lock = program().monitor.lock();
    program().contexts.end_capture();
  }
  return status;
}

}  // namespace gpupath::share
