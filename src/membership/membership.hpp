// Who is in a job whose ranks die and join.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace instep::detail {

/// Keys that are written once. There is no lock, which a stopped rank would hold.
class KeyStore {
 public:
  KeyStore() = default;
  KeyStore(const KeyStore&) = delete;
  KeyStore& operator=(const KeyStore&) = delete;
  virtual ~KeyStore() = default;

  virtual std::optional<std::string> get(const std::string& key) = 0;
  /// Whether the key was absent.
  virtual bool create(const std::string& key, const std::string& value) = 0;
};

/// A process's id is its launcher's, a dash, and a number.
using MemberIds = std::vector<std::string>;

/// Twice the calls that a member has committed, and one more while it holds the next one's result.
using CallProgress = std::int64_t;

/// Of a newcomer that does not hold the job's state yet.
inline constexpr CallProgress no_progress = -1;

/// The loops of a script count from 1. A process asks for this one to begin at the top.
inline constexpr std::int64_t from_the_top = 0;

/// The members at one time, in the order of their ranks.
struct View {
  std::int64_t number = 0;
  /// The number of the view whose members all began the script from its top.
  std::int64_t generation = 0;
  MemberIds members = {};
  std::size_t newcomers = 0;  ///< They come last.
  CallProgress least_progress = 0;
  std::int64_t next_request = 0;

  static auto fields(auto& self) {
    return std::tie(self.number, self.generation, self.members, self.newcomers, self.least_progress,
                    self.next_request);
  }

  /// The commit rule. A call returns only after a barrier that all enter with its result in hand.
  /// So either all survivors hold that result, or nobody has returned and all repeat the call.
  [[nodiscard]] bool commits(CallProgress own) const {
    return own % 2 == 1 && least_progress >= own;
  }
};

/// What a member says when it asks for the next view.
struct CheckIn {
  CallProgress progress = 0;
  MemberIds accused = {};                 ///< Those that it has lost, or has awaited for too long.
  std::int64_t admits_to = from_the_top;  ///< The loop that newcomers may join now, if any.

  static auto fields(auto& self) { return std::tie(self.progress, self.accused, self.admits_to); }
};

/// One process's side. Views are the keys view.0, view.1 and so on, and the first proposal wins.
/// No call waits: the caller asks again until it has an answer.
class Membership {
 public:
  Membership(std::shared_ptr<KeyStore> store, std::string id)
      : store_(std::move(store)), id_(std::move(id)) {}

  std::optional<View> view(std::int64_t number);
  std::optional<View> latest();

  /// On a launcher's evidence. `how` completes a sentence about that process.
  void note_gone(const std::string& id, const std::string& how);
  std::optional<std::string> how_gone(const std::string& id);
  bool has_ended(const View& view);

  /// Asks to be let into that loop.
  void request(std::int64_t loop);
  /// The living processes that have asked for `loop` since `view` was made.
  MemberIds candidates(const View& view, std::int64_t loop);

  /// Proposes a new generation, if the last has no member left and `least` ask to begin.
  void start(std::size_t least);

  void check_in(const View& view, const CheckIn& own);
  /// The view after `view`, once each of its members has checked in, is gone or is accused.
  /// `is_overdue` also gives up on those who share a launcher with an accused member that no
  /// launcher has reported: their host is lost.
  std::optional<View> decide(const View& view, bool is_overdue);

 private:
  MemberIds candidates(std::int64_t& next, std::int64_t loop);
  [[nodiscard]] static std::string check_in_key(const View& view, const std::string& id);

  std::shared_ptr<KeyStore> store_;
  std::string id_;
  std::optional<View> latest_;
};

}  // namespace instep::detail
