// On a shared board, work runs late: each stream has a thread that does its commands in order.
// That thread takes the driver's lock, so nobody may wait here while holding it.
#pragma once

#include "streams.h"

namespace vgpu::queues {

// Never blocks.
void enqueue(const Stream& stream, Command command);
// Blocks, as a real launch does, while too much is queued.
void await_room();

// A marker that is passed once all work that is queued now is done, on one stream or on all.
uint64_t mark(const Stream& stream);
std::vector<uint64_t> mark_all();
bool is_passed(uint64_t marker);
void await(uint64_t marker);

}  // namespace vgpu::queues
