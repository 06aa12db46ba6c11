#include "end.h"

namespace gpupath::traffic {

void churn(const Plan& plan, Tally& tally) {
  const Owned<ibv_context> context = open_device(plan.device);
  const auto make_domain = [&] {
    return own(VERB(ibv_alloc_pd)(context.get()), VERB(ibv_dealloc_pd), "ibv_alloc_pd");
  };
  const Buffer buffer(plan, plan.mr_bytes);
  for (Owned<ibv_pd> domain = make_domain();; ++tally.messages) {
    buffer.add_to(domain.get(), buffer.bytes);
    if (plan.own_domains) domain = make_domain();
  }
}

}  // namespace gpupath::traffic
