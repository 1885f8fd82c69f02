// A sum whose bits do not depend on who added what.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "instep/group.hpp"

namespace instep::detail {

/// Adds numbered terms along a tree that their count alone fixes: neighbours in pairs, then those
/// pairs in pairs, and so on. Each rank has a consecutive run of them, and adds up the subtrees
/// that lie within it. That leaves it with *parts*, at most two for each level.
///
/// Runs that are resumed keep their bits only as long as this tree stays as it is.
class PairwiseSum {
 public:
  /// Part `second` is added to part `first`.
  using Addition = std::pair<std::size_t, std::size_t>;

  /// A rank's part goes to a rank of its host, maybe itself, which adds it to one of its own.
  struct Handover {
    int from;
    std::size_t from_part;
    int to;
    std::size_t to_part;
  };

  /// Each rank's number of terms, which follow each other in rank order, and each host's ranks.
  explicit PairwiseSum(std::span<const std::size_t> counts,
                       std::span<const std::vector<int>> hosts = {});

  /// A rank puts its terms on a stack. How often it adds the top two after `term`.
  [[nodiscard]] std::size_t additions_after(std::size_t term) const { return local_.at(term); }

  /// How many parts each rank is left with.
  [[nodiscard]] const std::vector<std::size_t>& part_counts() const { return part_counts_; }

  /// On several hosts, these come next, so that only a host's subtrees cross the network.
  [[nodiscard]] const std::vector<Handover>& handovers() const { return handovers_; }

  /// Which of its parts each rank still has then.
  [[nodiscard]] const std::vector<std::vector<std::size_t>>& kept() const { return kept_; }

  /// What is left to do, with the kept parts of all numbered in order. The sum ends in part 0.
  [[nodiscard]] const std::vector<Addition>& last_additions() const { return last_; }

  /// The room that `finish` needs, in slices. A part has a slice for each rank.
  [[nodiscard]] std::size_t scratch_slices() const;

  /// Collective. All ranks get the sum, which is of floats. Handovers are messages with `tag`.
  ///
  /// `own` are this rank's parts, and are overwritten. They have the length of `output`, a multiple
  /// of the group's size, and the first may be `output`.
  void finish(Group& group, std::span<const Buffer> own, Buffer scratch, Buffer output,
              std::int64_t tag, const CallOptions& options) const;

 private:
  void finish_by_slices(Group& group, std::span<const Buffer> own, Buffer scratch, Buffer output,
                        const CallOptions& options) const;

  std::vector<std::size_t> local_;
  std::vector<std::size_t> part_counts_;
  std::vector<Handover> handovers_;
  std::vector<std::vector<std::size_t>> kept_;
  std::vector<Addition> last_;
};

}  // namespace instep::detail
