// The little of CUDA's driver that moving GPU memory takes. It is loaded on first use.
#pragma once

#include <span>

#include "basics.h"
#include "wire.h"

namespace gpupath::transport {

struct DmaBuffer {
  File file;        // Not open if the driver cannot export the memory.
  uint64_t offset;  // Of the memory in it.
};

struct Kernel {
  const std::string& image;  // A cubin, which is loaded once.
  const char* name;
  void (*on_host)(void** arguments);  // The virtual GPU runs this in its place.
};

// One GPU's primary context, and a stream of our own. Each call returns when its work is done.
class Gpu : Pinned {
 public:
  static Gpu& get(int device);
  // 0 if there is no driver.
  static int count();
  // The GPU on which this memory lies.
  static int device_of(const void* pointer);

  // Between any two of host memory, this GPU and a GPU that it can reach.
  void copy(void* to, const void* from, size_t bytes);
  void launch(const Kernel& kernel, size_t threads, void* argument);
  // Lets kernels that are already running see what NICs have written.
  void flush_nic_writes();
  DmaBuffer export_pages(std::span<char> memory);

  // Makes the GPU's context current on this thread, for as long as it lives.
  class Current : Pinned {
   public:
    explicit Current(const Gpu& gpu);
    ~Current();

   private:
    void* before_ = nullptr;
  };

  const int device;

 private:
  explicit Gpu(int number);

  void* context_ = nullptr;
  void* stream_ = nullptr;
  void* kernel_ = nullptr;
};

class GpuMemory : Pinned {
 public:
  GpuMemory(Gpu& gpu, size_t size);
  ~GpuMemory();

  std::span<char> bytes() const { return bytes_; }
  IpcHandle share() const;  // All zeros if it cannot be shared.

 private:
  Gpu& gpu_;
  std::span<char> bytes_;
};

// Another process's GpuMemory. Empty if this GPU cannot reach it.
class PeerMapping : Pinned {
 public:
  PeerMapping(Gpu& gpu, const IpcHandle& handle);
  ~PeerMapping();

  std::span<char> bytes() const { return bytes_; }

 private:
  Gpu& gpu_;
  std::span<char> bytes_;
};

// Physical memory on one GPU, which has no address until a Window shows it.
class Backing : Pinned {
 public:
  Backing(Gpu& gpu, size_t size);
  ~Backing();

  const int device;
  uint64_t handle = 0;
};

// Addresses that stay, while the memory behind them changes.
class Window : Pinned {
 public:
  explicit Window(size_t size);
  ~Window();

  // Shows `backing` to the GPU `viewer`. No work may be using the window.
  void show(const Backing& backing, int viewer);
  std::span<char> bytes() const { return bytes_; }

 private:
  std::span<char> bytes_;
  bool is_mapped_ = false;
};

}  // namespace gpupath::transport
