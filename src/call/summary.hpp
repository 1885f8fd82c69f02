// A call in words.
#pragma once

#include <string>
#include <string_view>

#include "instep/detail/runtime.hpp"
#include "instep/detail/summary.hpp"

namespace instep::detail {

std::string_view name_of(Operation operation);

/// Such as "float32[8, 4]".
std::string describe(const ConstBuffer& buffer);
/// Such as "all_reduce(sum, float32[8, 4])", or the call's label.
std::string describe(const Call& call);
/// The same, whatever the label.
std::string describe_operation(const Call& call);

/// Writes the call's C++ file and line, if it has them and they fit. Returns the length.
std::size_t write_source(const Call& call, std::span<char> room);
/// `site`, or where that is empty the call's C++ file and line.
Site with_source(Site site, const Call& call);

/// Where the user made `call`. Ask on the thread that made it, before it returns.
inline Site site_of(const Call& call) { return with_source(runtime().site(), call); }

}  // namespace instep::detail
