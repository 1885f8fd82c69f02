// A process's networks. Groups whose leaders are the same processes take turns on them.
#pragma once

#include <array>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "call/settings.hpp"
#include "call/tuning.hpp"
#include "instep/detail/network.hpp"
#include "os/doorbell.hpp"

namespace instep::detail {

/// Makes `buffer` at least `bytes` long, and returns that much of it.
inline std::span<std::byte> room_in(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return {buffer.data(), bytes};
}

/// Cuts the front of `bytes` into blocks of these sizes.
inline LeaderBlocks blocks_of(std::span<std::byte> bytes, std::span<const std::size_t> sizes) {
  LeaderBlocks blocks;
  blocks.reserve(sizes.size());
  for (std::size_t first = 0; const std::size_t size : sizes) {
    blocks.push_back(bytes.subspan(std::exchange(first, first + size), size));
  }
  return blocks;
}

/// The memory of one chunk. After an error it stays with transfers that cannot be stopped.
struct ChunkBuffers {
  std::vector<std::byte> outbound;
  std::vector<std::byte> inbound;
};

/// A network with its memory. One call at a time uses it.
class GlooGroup {
 public:
  /// A transfer fails when a peer dies, so the control channel gets a moment to say who did.
  struct Error {
    std::string text;
    Instant at = Instant::clock::now();
  };

  GlooGroup(std::uint64_t id, std::uint64_t leaders, std::shared_ptr<Network> network)
      : id_(id), leaders_(leaders), network_(std::move(network)) {}

  /// The same on all its leaders.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  /// A hash of its leaders' processes.
  [[nodiscard]] std::uint64_t leaders() const { return leaders_; }
  [[nodiscard]] os::Doorbell& bell() const { return progress_->bell; }
  ChunkBuffers& buffers(std::size_t chunk) { return buffers_[chunk % buffers_.size()]; }
  [[nodiscard]] bool can_borrow() const { return network_->can_borrow(); }
  void stop() { network_->stop(); }

  void start(std::size_t chunk, const Transfer& transfer);
  /// Whether all transfers of that chunk have ended well.
  [[nodiscard]] bool has_finished(std::size_t chunk) const;
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] bool has_been_used() const { return has_been_used_; }
  [[nodiscard]] std::optional<Error> error() const;

 private:
  struct Progress {
    std::mutex mutex;
    std::array<int, tuning::chunks_in_flight> running = {};
    std::optional<Error> error;
    os::Doorbell bell;
  };

  std::uint64_t id_;
  std::uint64_t leaders_;
  bool has_been_used_ = false;
  std::array<ChunkBuffers, tuning::chunks_in_flight> buffers_;
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::shared_ptr<Network> network_;
};

/// Safe on any thread. Any process may close an idle Gloo group at any time: leaders use one only
/// if all have taken the same, and make a new one otherwise.
class NetworkPool {
 public:
  /// That of a ProcessState's process(). It lasts as long as somebody holds it.
  static std::shared_ptr<NetworkPool> of(std::uint64_t process);

  /// Idle Gloo groups are kept only for leaders that have a user.
  void add_user(std::uint64_t leaders);
  void remove_user(std::uint64_t leaders);

  /// The `preferred` one if it is idle, or else the idle one that all would choose; or null.
  std::unique_ptr<GlooGroup> take(std::uint64_t leaders, std::uint64_t preferred);
  void give_back(std::unique_ptr<GlooGroup> gloo_group);
  /// For one that is not to be used again. It is closed once its transfers have ended, if ever.
  static void retire(std::unique_ptr<GlooGroup> gloo_group);

 private:
  using GlooGroups = std::list<std::unique_ptr<GlooGroup>>;

  std::mutex mutex_;
  std::map<std::uint64_t, int> users_;
  GlooGroups idle_;  // The latest to be used comes first.
};

}  // namespace instep::detail
