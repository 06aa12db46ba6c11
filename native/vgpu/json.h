// Just enough JSON writing for events.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace vgpu::json {

// Text that is JSON already.
struct Raw {
  std::string_view text;
};

inline void append(std::string& out, Raw raw) { out += raw.text; }

template <std::integral Integer>
void append(std::string& out, Integer value) {
  if constexpr (std::same_as<Integer, bool>) {
    out += value ? "true" : "false";
  } else {
    out += std::to_string(value);
  }
}

// Strings are names of things, so a character that would need escaping is just blanked.
inline void append(std::string& out, std::string_view text) {
  out += '"';
  for (const char c : text) out += c < ' ' || c > '~' || c == '"' || c == '\\' ? '_' : c;
  out += '"';
}

template <typename Range, typename Write>
void append_each(std::string& out, const Range& items, Write write) {
  out += '[';
  for (const auto& item : items) {
    write(item);
    out += ',';
  }
  if (out.back() == ',') out.pop_back();
  out += ']';
}

template <typename Range>
void append_list(std::string& out, const Range& items) {
  append_each(out, items, [&](const auto& item) { append(out, item); });
}

// The values, with commas between.
template <typename First, typename... Rest>
std::string fields(const First& first, const Rest&... rest) {
  std::string out;
  append(out, first);
  ((out += ',', append(out, rest)), ...);
  return out;
}

template <typename... Values>
std::string array(const Values&... values) {
  return '[' + fields(values...) + ']';
}

}  // namespace vgpu::json
