// How ranks on any hosts learn of each other through a key-value store.
#pragma once

#include "bootstrap/forming_group.hpp"

namespace instep::detail {

struct Peers {
  std::vector<PeerInfo> infos;   ///< By rank.
  std::shared_ptr<Inbox> inbox;  ///< This rank's, if there are several hosts.
};

/// A store outlives groups, and under torchrun whole attempts, whose count the hosts may not agree
/// on. So any key may be left over, and a value counts only if it repeats its reader's nonce:
///
/// 1. Each rank publishes its PeerInfo. Rank 0 publishes a session with the nonces it has read.
/// 2. A rank that finds its nonce there publishes its PeerInfo again, with rank 0's nonce, and with
///    a control port if the group spans hosts.
/// 3. Once all have, rank 0 adds everybody's PeerInfo to the session.
Peers rendezvous_by_store(const std::shared_ptr<Store>& store, FormingGroup& forming);

}  // namespace instep::detail
