#include "messages.h"

#include <cstdlib>
#include <cstring>

#include "../vgpu/json.h"

namespace gpupath::share {

namespace json = vgpu::json;

Grant Order::grant(const std::string& uuid) const {
  const auto found = grants.find(uuid);
  return found != grants.end() ? found->second : Grant{};
}

// Words with a space after each, and then the reason.
Order read_order(const std::string& line) {
  std::string_view rest = line;
  const auto word = [&] {
    const std::string_view first = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(first.size() + 1, rest.size()));
    return std::string(first);
  };
  const auto read = [&]<typename... Fields>(Fields&... fields) {
    ((fields = static_cast<Fields>(std::strtoll(word().c_str(), nullptr, 10))), ...);
  };
  Order order;
  size_t gpus = 0;
  read(order.epoch, order.mode, order.nudges, order.refused, order.answered, order.is_contended,
       order.prefetch, order.stop_again, order.priority, order.is_paused, order.is_ending,
       order.away, order.pinned, order.pageable, order.disk, order.timeout_s, gpus);
  while (gpus-- > 0) {
    Grant& grant = order.grants[word()];
    read(grant.credit, grant.shown);
  }
  order.reason = rest;
  return order;
}

std::string write_hello(uint32_t token, const std::string& gang) {
  return json::array("hello", kProtocolVersion, token, gang);
}

std::string write_report(const Report& report, const Order& order) {
  std::string gpus;
  json::append_each(gpus, report.gpus, [&](const GpuReport& gpu) {
    gpus += json::array(gpu.uuid, gpu.movable, gpu.resident, gpu.fixed, gpu.asked,
                        order.grant(gpu.uuid).credit);
  });
  std::string notes;
  json::append_list(notes, report.notes);
  const HostReport& host = report.host;
  return json::array("report", order.epoch, static_cast<int>(order.mode), order.priority,
                     order.is_paused, order.is_ending, report.is_open, report.is_drained,
                     report.wants, report.must_run, report.is_woken, report.asks, report.queries,
                     report.bytes_in, report.bytes_out, report.largest_chunk, host.secured,
                     host.pinned, host.pageable, host.pageable_held, host.disk, host.disk_held,
                     json::Raw{gpus}, report.trouble, json::Raw{notes});
}

}  // namespace gpupath::share
