// A bare TCP ping-pong of 8 bytes on loopback, between two processes. It prints the median round
// trip in seconds. With an argument the receivers spin, and else they block.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

int main(int count, char**) {
  constexpr int kTrips = 20'000;
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* const address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  const int door = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(door, address, size) || listen(door, 1) || getsockname(door, address, &size)) return 1;
  const bool starts = fork() != 0;
  const int link = starts ? accept(door, nullptr, nullptr) : socket(AF_INET, SOCK_STREAM, 0);
  if (!starts && connect(link, address, size) != 0) return 1;
  const int on = 1;
  setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);

  std::vector<double> times_s;
  for (long word = 0; std::ssize(times_s) < kTrips;) {
    const auto start = std::chrono::steady_clock::now();
    if (starts) send(link, &word, sizeof word, 0);
    ssize_t got = -1;
    while (got < 0) got = recv(link, &word, sizeof word, count > 1 ? MSG_DONTWAIT : 0);
    if (got != sizeof word) return 1;
    if (!starts) send(link, &word, sizeof word, 0);
    times_s.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times_s);
  if (starts) std::printf("%g\n", times_s[kTrips / 2]);
  wait(nullptr);
}
