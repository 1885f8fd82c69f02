#include "call/summary.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "call/routes.hpp"

namespace instep::detail {
namespace {

std::string typed_shape(DType dtype, std::span<const std::int64_t> shape, bool cut = false) {
  std::string text;
  for (const std::int64_t extent : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  }
  return std::string(name_of(dtype)) + "[" + text + (cut ? ", ...]" : "]");
}

std::string with_arguments(const Summary& call, const std::string& data) {
  std::string text = std::string(name_of(call.operation)) + "(";
  if (reduces(call.operation)) text += std::string(name_of(call.reduction)) + ", ";
  if (call.operation == Operation::all_to_all) {
    text += name_of(call.dtype);  // Its sizes may differ by rank.
  } else if (call.operation != Operation::barrier) {
    text += data;
  }
  if (only_root_sends(call.operation) || only_root_receives(call.operation)) {
    text += ", root=" + std::to_string(call.root);
  }
  if (is_message(call.operation)) {
    text += call.operation == Operation::send ? ", to " : ", from ";
    text += call.root == any_source ? "any rank" : "rank " + std::to_string(call.root);
    if (call.tag != 0) text += ", tag=" + std::to_string(call.tag);
  }
  return text + ")";
}

}  // namespace

std::string_view name_of(Operation operation) {
  constexpr auto names = std::to_array<std::string_view>(
      {"barrier", "broadcast", "reduce", "all_reduce", "gather", "all_gather", "scatter",
       "reduce_scatter", "all_to_all", "send", "recv"});
  return names.at(static_cast<std::size_t>(operation));
}

Summary::Summary(const Call& call)
    : operation(call.operation), reduction(call.reduction), root(call.root), tag(call.tag) {
  set_buffer(own_buffer(call));
  set_label(call.options.label);
}

void Summary::set_buffer(const ConstBuffer& own) {
  dtype = own.dtype;
  dimensions = static_cast<std::uint8_t>(std::clamp<std::size_t>(own.shape.size(), 1, 255));
  shape[0] = static_cast<std::int64_t>(own.count);
  std::copy_n(own.shape.begin(), std::min(own.shape.size(), shape.size()), shape.begin());
}

std::string Summary::text() const {
  if (label[0] != '\0') return {label.data(), ::strnlen(label.data(), label.size())};
  const std::size_t kept = std::min<std::size_t>(dimensions, shape.size());
  return with_arguments(*this, typed_shape(dtype, std::span(shape).first(kept), kept < dimensions));
}

std::string describe(const ConstBuffer& buffer) {
  const auto count = static_cast<std::int64_t>(buffer.count);
  return typed_shape(buffer.dtype, buffer.shape.empty() ? std::span(&count, 1) : buffer.shape);
}

std::string describe_operation(const Call& call) {
  return with_arguments(Summary(call), describe(own_buffer(call)));
}

std::string describe(const Call& call) {
  return call.options.label.empty() ? describe_operation(call) : call.options.label;
}

std::size_t write_source(const Call& call, std::span<char> room) {
  constexpr std::size_t longest_line = std::string_view(":4294967295").size();
  const std::source_location& where = call.options.where;
  if (where.line() == 0 || room.size() < longest_line) return 0;
  const char* const slash = std::strrchr(where.file_name(), '/');
  const std::string_view file = slash == nullptr ? where.file_name() : slash + 1;
  char* const colon = room.data() + file.copy(room.data(), room.size() - longest_line);
  *colon = ':';
  return static_cast<std::size_t>(std::to_chars(colon + 1, colon + longest_line, where.line()).ptr -
                                  room.data());
}

Site with_source(Site site, const Call& call) {
  std::array<char, 256> room{};
  if (site.text.empty()) site.text.assign(room.data(), write_source(call, room));
  return site;
}

}  // namespace instep::detail
