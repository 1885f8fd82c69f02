// The root's record of volumes that arrive in pieces: what it has, and who must wait.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

namespace instep::detail {

/// A volume is open, and takes memory on the root, from its first piece until it is whole. To keep
/// few open, the root holds back a rank that has run ahead: it refuses that rank's next piece for
/// as long as the others may still complete one of that rank's volumes.
class Assembly {
 public:
  enum class Verdict : std::uint8_t { held, repeated, taken, completes };

  struct Gap {
    std::size_t volume;
    std::int64_t first;
    std::int64_t count;
  };

  /// The open volumes that a rank may have a part in before it is first held.
  static constexpr std::size_t first_allowance = 2;

  explicit Assembly(std::size_t ranks);

  /// Returns its number. Without a size it is never whole, and holds nobody.
  std::size_t add_volume(std::optional<std::int64_t> size);

  /// After `held`, offer the same piece again later. At least one unfinished rank always gets its
  /// piece taken, so the ranks cannot all be waiting.
  Verdict offer(std::size_t rank, std::size_t volume, std::int64_t index);
  /// The rank has no more pieces.
  void finish(std::size_t rank);

  /// For each index of an open volume, ascending: how many of its pieces were taken before it.
  [[nodiscard]] std::vector<std::int64_t> order(std::size_t volume) const;
  /// The volumes that lack pieces. One without a size ends at its highest index.
  [[nodiscard]] std::vector<Gap> gaps() const;

 private:
  struct Volume {
    std::optional<std::int64_t> size;
    std::unordered_map<std::int64_t, std::int64_t> arrivals = {};
    std::vector<std::size_t> contributors = {};
    bool whole = false;
  };

  struct Rank {
    std::size_t open = 0;
    std::size_t allowance = first_allowance;
    std::int64_t delivered = 0;
    bool finished = false;
    std::optional<std::size_t> held_at = std::nullopt;
    /// What each rank had delivered when this held one last saw one of its volumes grow.
    std::vector<std::int64_t> delivered_then = {};
  };

  [[nodiscard]] static std::vector<std::int64_t> indices_of(const Volume& volume);
  bool may_open(Rank& rank, std::size_t volume);
  [[nodiscard]] bool waits_in_vain(const Rank& rank, std::int64_t size) const;

  std::vector<Volume> volumes_;
  std::vector<Rank> ranks_;
};

}  // namespace instep::detail
