#include "gloo_trade.hpp"

#include <ATen/ops/from_blob.h>

#include <cstring>

namespace instep::adapter {
namespace {

constexpr std::chrono::milliseconds a_moment{1};

std::vector<at::Tensor> message_in(std::span<std::byte> block) {
  return {at::from_blob(block.data(), {std::ssize(block)}, at::kByte)};
}

/// Keeps the first failure.
void attempt(std::optional<std::string>& failure, const auto& work) {
  try {
    work();
  } catch (const std::exception& error) {
    failure = failure.value_or(error.what());
  }
}

}  // namespace

Trade::Trade(c10d::Backend& gloo, detail::Transfer transfer, int tag, bool is_connected,
             detail::Network::OnEnd on_end)
    : gloo_(gloo), transfer_(std::move(transfer)), tag_(tag), on_end_(std::move(on_end)) {
  if (is_connected) attempt(failure_, [&] { post(); });
  thread_ = std::async(std::launch::async, [this, is_connected] {
    if (!is_connected) attempt(failure_, [&] { post(); });
    finish();
  });
}

bool Trade::has_ended() const {
  return thread_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Trade::stop_if_lent() {
  if (!transfer_.is_lent) return;
  for (const auto& work : works_) work->abort();
  thread_.wait();
}

void Trade::disconnect() const {
  if (!has_ended()) return;
  std::optional<std::string> expected;  // A message does not end twice.
  for (const auto& work : works_) attempt(expected, [&] { work->wait(a_moment); });
}

/// Gloo's own all-to-all sends first. Its word that it is ready to receive then waits behind that
/// data, so the two directions of a link take turns. It also connects leaders that trade nothing.
void Trade::post() {
  const detail::LeaderBlocks& sent = transfer_.sent;
  const detail::LeaderBlocks& received = transfer_.received;
  const auto me = static_cast<std::size_t>(gloo_.getRank());
  const std::size_t size = sent.size();
  for (std::size_t turn = 1; turn < size; ++turn) {
    const std::size_t from = (me + size - turn) % size;
    if (received[from].empty()) continue;
    std::vector message = message_in(received[from]);
    works_.push_back(gloo_.recv(message, static_cast<int>(from), tag_));
  }
  for (std::size_t turn = 1; turn < size; ++turn) {
    const std::size_t to = (me + turn) % size;
    if (sent[to].empty()) continue;
    std::vector message = message_in(sent[to]);
    works_.push_back(gloo_.send(message, static_cast<int>(to), tag_));
  }
  if (!sent[me].empty()) std::memcpy(received[me].data(), sent[me].data(), sent[me].size());
}

/// Afterwards each message has ended, or its connection is closed.
void Trade::finish() {
  for (const auto& work : works_) {
    attempt(failure_, [&] {
      while (!work->wait(failure_ ? a_moment : kNoTimeout)) failure_ = "the transfer was stopped";
    });
  }
  on_end_(failure_);
}

}  // namespace instep::adapter
