#include "wire.h"

namespace gpupath::transport {

uint64_t sign(const Key& key, std::string_view message) {
  uint64_t a = key[0] ^ 0x736f6d6570736575;
  uint64_t b = key[1] ^ 0x646f72616e646f6d;
  uint64_t c = key[0] ^ 0x6c7967656e657261;
  uint64_t d = key[1] ^ 0x7465646279746573;
  const auto mix = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      a += b;
      c += d;
      b = std::rotl(b, 13) ^ a;
      d = std::rotl(d, 16) ^ c;
      a = std::rotl(a, 32) + d;
      c += b;
      b = std::rotl(b, 17) ^ c;
      d = std::rotl(d, 21) ^ a;
      c = std::rotl(c, 32);
    }
  };
  const auto absorb = [&](uint64_t word) {
    d ^= word;
    mix(2);
    a ^= word;
  };

  uint64_t last = uint64_t{message.size()} << 56;
  while (const auto word = take<uint64_t>(message)) absorb(*word);
  message.copy(reinterpret_cast<char*>(&last), message.size());
  absorb(last);
  c ^= 0xff;
  mix(4);
  return a ^ b ^ c ^ d;
}

}  // namespace gpupath::transport
