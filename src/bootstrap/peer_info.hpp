// What a rank tells the others through the store, before they share anything else.
#pragma once

#include <string>
#include <tuple>

#include "call/settings.hpp"
#include "cluster/inbox.hpp"
#include "diagnosis/failure.hpp"

namespace instep::detail {

/// How far apart a group's ranks lie. Pretend hosts are on one machine.
enum class Extent : std::uint8_t { host, machine, network };

struct PeerInfo {
  int version = protocol_version;  ///< Comes first in every version.
  int size = 0;
  std::uint64_t nonce = 0;    ///< New for each attempt to join. It also names the inbox.
  std::uint64_t session = 0;  ///< Rank 0's nonce, once this rank has seen it.
  std::string machine = {};
  std::string host = {};  ///< INSTEP_HOST.
  std::uint64_t pid_namespace = 0;
  int pid = 0;
  std::uint64_t network_chunk_bytes = 0;  ///< All use rank 0's.
  Extent extent = Extent::host;           ///< The widest that `endpoint` serves.
  Endpoint endpoint = {};
  Identity identity = {};
  Failure failure = {};  ///< Why this rank has given up, if it has a message.

  [[nodiscard]] Extent distance_to(const PeerInfo& other) const {
    if (machine != other.machine) return Extent::network;
    return host == other.host ? Extent::host : Extent::machine;
  }
  [[nodiscard]] bool has_given_up() const { return !failure.message.empty(); }

  static auto fields(auto& self) {
    return std::tie(self.version, self.size, self.nonce, self.session, self.machine, self.host,
                    self.pid_namespace, self.pid, self.network_chunk_bytes, self.extent,
                    self.endpoint, self.identity, self.failure);
  }
};

}  // namespace instep::detail
