#pragma once

#include <cstdint>
#include <string>

namespace vgpu {

// The kind of GPU, from the GPUPATH_VGPU_* variables that vgpu/environment.py sets.
struct DeviceSheet {
  std::string name;
  int count;
  int64_t memory_bytes;
  int sms;
  int major, minor;
  int hbm_gb_per_s;
  int power_limit_w;
  // Each GPU then has its own, all of it holds its bytes, and every copy is made.
  bool has_real_memory;
};

const DeviceSheet& sheet();
int attribute_value(int attribute);
int current_device();

}  // namespace vgpu
