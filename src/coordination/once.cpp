#include "instep/once.hpp"

#include <algorithm>

#include "coordination/values.hpp"
#include "group/core.hpp"

namespace instep::detail {

void move_once(Group& group, bool per_host, FunctionRef<Packed()> work, const Unpacker& unpacker,
               const CallOptions& options) {
  const std::vector<Ranks>& hosts = Access::core(group).parts().hosts;
  const int rank = group.rank();
  if (!per_host || hosts.size() == 1) {
    const auto pack = [&] { return rank == 0 ? Outgoing{{work()}} : Outgoing{}; };
    return move_values(group, Operation::broadcast, pack, unpacker, options);
  }
  const Ranks& served = *std::ranges::find_if(
      hosts, [&](const Ranks& host) { return std::ranges::count(host, rank) > 0; });
  const bool works = rank == served.front();
  const auto worker = static_cast<std::size_t>(served.front());
  const auto pack = [&] {
    Outgoing outgoing{std::vector<Packed>(static_cast<std::size_t>(group.size()))};
    if (!works) return outgoing;
    const Packed value = work();
    for (const int to : std::span(served).subspan(1)) {
      outgoing.values[static_cast<std::size_t>(to)] = value;
    }
    return outgoing;
  };
  const auto from_worker = [&](Headers headers) { return headers.subspan(worker, works ? 0 : 1); };
  const auto allocate = [&](Headers headers) {
    std::vector<Segments> rooms(headers.size());
    for (Segments& room : unpacker.allocate(from_worker(headers))) rooms[worker] = std::move(room);
    return rooms;
  };
  const auto unpack = [&](Headers headers) { unpacker.unpack(from_worker(headers)); };
  move_values(group, Operation::all_to_all, pack, {allocate, unpack}, options);
}

std::string once_as_bytes(Group& group, const std::function<std::string()>& work,
                          const CallOptions& options) {
  std::string text;
  const auto unpack = [&](Headers headers) {
    if (!headers.empty()) text = headers.front();
  };
  move_once(
      group, false, [&] { return Packed{text = work()}; },
      {[](Headers) { return std::vector<Segments>(); }, unpack}, options.with_label("once()"));
  return text;
}

}  // namespace instep::detail
