// This process as the daemon sees it: all of the library's parts, and the thread that obeys.
#pragma once

#include "handles.h"
#include "heap.h"
#include "link.h"
#include "mover.h"

namespace gpupath::share {

class Program {
 public:
  Program();

  // The GPU of this thread's context, or null.
  Gpu* current_gpu();
  // How much of a GPU is free, as far as this program need know. Empty if the daemon lacks it.
  std::optional<size_t> free_bytes(Lock& lock, const std::string& uuid);
  // Needs no lock.
  void note(const std::string& text);

  Monitor monitor;
  Contexts contexts{monitor};
  Gate gate{monitor, contexts};
  Store store;
  Memory memory{monitor, gate, store};
  Mover mover{monitor, contexts, gate, memory, store};
  Heap heap{contexts, memory};
  Handles handles{memory};

 private:
  void serve();
  void obey(const std::string& line);
  Report report() const;

  Link link_;
  uint64_t queries_ = 0;
};

// Joins the daemon at first use. A forked child starts anew.
Program& program();

}  // namespace gpupath::share
