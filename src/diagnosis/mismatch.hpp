// From what each rank called to the message of a MismatchError.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "call/routes.hpp"
#include "diagnosis/failure.hpp"
#include "instep/detail/runtime.hpp"

namespace instep::detail {

/// A rank's own description of a call on which the ranks disagree.
struct CallDescription {
  struct Block {
    int peer = 0;
    std::uint64_t signature = 0;
    std::string text;

    static auto fields(auto& self) { return std::tie(self.peer, self.signature, self.text); }
  };

  std::uint64_t fingerprint = 0;
  Operation operation = Operation::barrier;
  std::string label;
  std::string details;
  Site site;
  std::vector<Block> sends;
  std::vector<Block> expects;

  static auto fields(auto& self) {
    return std::tie(self.fingerprint, self.operation, self.label, self.details, self.site.text,
                    self.site.in_backward, self.sends, self.expects);
  }
};

CallDescription description_of(const Call& call, Position me, Site site);

/// `descriptions` has an entry for each rank, empty for those that have not reached the call.
Failure explain_mismatch(const std::string& group, std::uint64_t call,
                         const std::vector<std::optional<CallDescription>>& descriptions,
                         const std::vector<int>& job_ranks);

struct MessageEnd {
  int rank;
  int job_rank;
  std::string call;
  std::string site;
};

Failure explain_message_mismatch(const std::string& group, const MessageEnd& sender,
                                 const MessageEnd& receiver);

}  // namespace instep::detail
