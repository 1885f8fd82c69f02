#include "data/windows.hpp"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace instep::detail {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw std::invalid_argument(text.str());
}

Extents starts_along(std::int64_t length, std::int64_t size, double overlap) {
  if (length < 1) refuse("it is empty");
  if (size < 1) refuse("size must be at least 1, not ", size);
  if (!(overlap >= 0 && overlap < 1)) refuse("overlap must be from 0 to below 1, not ", overlap);
  if (size >= length) return {(length - size) / 2};
  const auto stride = static_cast<std::int64_t>(static_cast<double>(size) * (1 - overlap));
  Extents starts;
  for (std::int64_t at = 0; at + size < length; at += std::max<std::int64_t>(stride, 1)) {
    starts.push_back(at);
  }
  starts.push_back(length - size);
  return starts;
}

}  // namespace

std::vector<Extents> window_starts(const Extents& space, const Extents& size,
                                   const std::vector<double>& overlap) {
  if (space.empty()) refuse("it needs a dimension of channels, and at least one of space");
  for (const auto& [name, given] : {std::pair("size", size.size()), {"overlap", overlap.size()}}) {
    if (given == space.size()) continue;
    refuse("it has ", space.size(), " dimensions after its channels, but ", name, " has ", given);
  }
  std::vector<Extents> starts(space.size());
  for (std::size_t at = 0; at < space.size(); ++at) {
    starts[at] = starts_along(space[at], size[at], overlap[at]);
  }
  return starts;
}

}  // namespace instep::detail
