// The memory of one window, for all ranks of a node, side by side in this process's addresses.
// Each rank makes its own part, and maps the others' by their descriptors.
#pragma once

#include <vector>

#include "../transport/gpu.h"

namespace gpupath::onesided {

using namespace transport;

class NodeMemory : Pinned {
 public:
  NodeMemory(int device, size_t bytes, int node_size, int place, bool multicasts);
  ~NodeMemory();

  static bool has_switch(int device);

  int descriptor() const { return *own_file_; }
  void attach(int place, int descriptor);

  // The first rank makes the multicast object, which each then joins. Once all have, each binds.
  File make_multicast() const;
  void join_multicast(int descriptor);
  void bind_multicast();

  char* at(int place) const { return base_ + place * stride_; }
  size_t stride() const { return stride_; }
  char* multicast() const { return is_bound_ ? at(node_size) : nullptr; }

  const int device, node_size, own_place;

 private:
  void make_on_gpu(size_t bytes);
  void map(int place, uint64_t handle);
  void release();

  const bool multicasts_;
  char* base_ = nullptr;
  size_t stride_ = 0;
  File own_file_;
  std::vector<uint64_t> handles_;  // This rank's first, and the multicast object last.
  std::vector<int> mapped_;
  bool is_bound_ = false;
};

}  // namespace gpupath::onesided
