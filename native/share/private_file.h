#pragma once

#include <string>

namespace gpupath::share {

// A descriptor that a forked child closes. A child that kept its parent's socket, pool or spill
// file would keep them after the parent's death.
class PrivateFile {
 public:
  PrivateFile() = default;
  explicit PrivateFile(int descriptor) { reset(descriptor); }
  PrivateFile(const PrivateFile&) = delete;
  PrivateFile& operator=(const PrivateFile&) = delete;
  ~PrivateFile() { reset(); }

  void reset(int descriptor = -1);
  int operator*() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  static void close_all_in_child();

 private:
  int descriptor_ = -1;
};

// Such as "cannot open x: No such file or directory".
std::string describe_errno(const std::string& action, int error);

}  // namespace gpupath::share
