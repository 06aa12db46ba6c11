// Words for why an operation cannot end, from what each rank says of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace gpupath::comm {

struct Testimony {
  int global_rank;
  std::optional<std::string> description;  // Missing if it is silent; empty if it has not begun.
  std::string route = {};                  // To a silent rank.
};

// Nothing if those who have begun it agree.
std::optional<std::string> name_the_odd(const std::vector<Testimony>& ranks);

// Nothing if all have answered and begun it.
std::optional<std::string> name_the_absent(const std::vector<Testimony>& ranks);

std::string list_ranks(const std::vector<int>& ranks);

}  // namespace gpupath::comm
