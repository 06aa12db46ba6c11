#include "striping.h"

#include <algorithm>
#include <map>

#include "paths.h"

namespace gpupath::flow {

std::vector<double> stripe(std::vector<transport::PathState> paths, size_t message_bytes) {
  const auto moves = [](const transport::PathState& path) { return path.bytes_per_s > 0; };
  require(!paths.empty() && std::ranges::all_of(paths, moves), "each path needs a rate");
  std::vector<double> taken_bytes(paths.size());
  std::vector<double> free_at_s(paths.size());
  std::multimap<double, transport::Choice> acks;
  for (double now_s = 0; message_bytes > 0;) {
    if (const auto choice = choose_for_chunk(paths, message_bytes)) {
      transport::PathState& path = paths[choice->path];
      const auto bytes = static_cast<double>(choice->bytes);
      double& sent_s = free_at_s[choice->path];
      sent_s = std::max(sent_s, now_s) + bytes / path.bytes_per_s;
      acks.emplace(sent_s + path.round_trip_s, *choice);
      path.flying_bytes += choice->bytes;
      ++path.flying_chunks;
      taken_bytes[choice->path] += bytes;
      message_bytes -= choice->bytes;
    } else {
      const auto ack = acks.extract(acks.begin());
      now_s = ack.key();
      paths[ack.mapped().path].flying_bytes -= ack.mapped().bytes;
      --paths[ack.mapped().path].flying_chunks;
    }
  }
  return taken_bytes;
}

}  // namespace gpupath::flow
