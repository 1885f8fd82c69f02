#include "federated/push_sum.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "group/core.hpp"

namespace instep::detail {
namespace {

/// A rank keeps at least this part of its quota. One that runs ahead of its peers would halve
/// towards 0 otherwise, and its training would count for nothing.
constexpr double least_weight = 0.5;
constexpr double least_share = 1.0 / 16;  // A smaller one is not worth a message.

/// From 2 on, training that reaches a local optimum between steps would oscillate.
constexpr double largest_gain = 1.5;

/// A rank may lead the slowest by this many steps, and this part of its steps, before it is damped.
constexpr double free_steps = 4;
constexpr double free_part = 1.0 / 16;

constexpr std::int64_t receipt = 0;

}  // namespace

PushSum::PushSum(Group group, const std::vector<int>& hops, std::vector<double> samples,
                 std::size_t parameters, Tags tags, CallOptions options)
    : group_(std::move(group)),
      rank_(static_cast<std::size_t>(group_.rank())),
      quotas_(std::move(samples)),
      parameters_(parameters),
      tags_(tags),
      options_(std::move(options)) {
  const int size = group_.size();
  if (std::ssize(quotas_) != size) throw std::invalid_argument("each rank needs its samples");
  const double mean = std::accumulate(quotas_.begin(), quotas_.end(), 0.0) / size;
  for (double& quota : quotas_) quota /= mean;
  for (const int hop : hops) {
    edges_.push_back({(group_.rank() + hop) % size, (group_.rank() + size - hop) % size});
  }
}

void PushSum::start_from(flat::Tensors model) {
  estimate_.resize(flat::length(model));
  flat::read(model, estimate_);
  counted_.assign(quotas_.size(), 0);
  active_.resize(quotas_.size());
  std::iota(active_.begin(), active_.end(), 0);
  std::erase(active_, group_.rank());
  has_given_notice_ = false;
  weight_ = quotas_[rank_];
}

std::optional<std::size_t> PushSum::find_diverged(flat::Tensors model) const {
  return flat::find_diverged(model, estimate_);
}

bool PushSum::step(flat::Tensors model) {
  if (find_diverged(model)) return false;
  while (!active_.empty()) {
    const auto notice = Access::core(group_).probe(active_, tags_.notice, false, options_);
    if (!notice) break;
    take_notice(notice->source);
  }
  std::vector<Edges*> ready;
  double coming = 0;
  for (Edges& edges : edges_) {
    if (!edges.arrival) listen(edges);
    // Besides looking, this moves what has come, and names a peer that has died.
    if (Access::core(group_).probe({edges.to}, tags_.receipt, false, options_)) take_receipt(edges);
    if (!edges.arrival || !edges.arrival->done()) continue;
    edges.arrival->wait();  // For its error.
    hear(edges);
    if (edges.inbox->back() == 0) continue;  // A closing share stays there for finish().
    coming += edges.inbox->back();
    ready.push_back(&edges);
  }
  // Shares in flight do not train, so the gain quota / weight_ would add the whole change to the
  // mass. It is capped so that, after mixing, the model has not moved further than training took
  // it.
  const double quota = quotas_[rank_];
  const double gain = pace() * std::min(std::min(weight_ + coming, quota) / weight_, largest_gain);
  read_training(model, gain);
  counted_[rank_] += gain * weight_ / quota;
  for (Edges* const edges : ready) take(*edges);
  give();
  flat::write(estimate_, model);
  return true;
}

void PushSum::give_notice() {
  if (std::exchange(has_given_notice_, true)) return;
  const auto steps = std::make_shared<double>(counted_[rank_]);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank()) continue;
    const Call call = send_call(std::span(steps.get(), 1), rank, tags_.notice, options_);
    std::ignore = Access::start(group_, call, [steps](const auto&) {});
  }
}

void PushSum::take_notice(int rank) {
  double& steps = counted_[static_cast<std::size_t>(rank)];
  group_.receive(std::span(&steps, 1), rank, tags_.notice, options_);
  std::erase(active_, rank);
}

bool PushSum::is_active(int rank) const { return std::ranges::binary_search(active_, rank); }

void PushSum::finish(flat::Tensors model) {
  give_notice();
  Payload closing;
  const auto allocate = [&] {
    closing = share_of(0);
    for (Edges& edges : edges_) {
      if (!edges.arrival) listen(edges);
    }
  };
  agree_on(group_, allocate, options_);
  while (!active_.empty()) take_notice(active_.back());
  read_training(model, quotas_[rank_] / weight_);
  std::vector<Work> sent;
  sent.reserve(edges_.size());
  for (const Edges& edges : edges_) sent.push_back(send(closing, edges.to));
  for (Edges& edges : edges_) {
    while (take(edges)) {
    }
  }
  for (Edges& edges : edges_) {
    if (edges.awaits_receipt) take_receipt(edges);
  }
  for (const Work& work : sent) work.wait();

  const Buffer estimate{std::span(estimate_)};
  flat::average(group_, {&estimate, 1}, weight_, options_);
  flat::write(estimate_, model);
  start_from(model);
}

/// A buffer's change has no gain, so that it stays a mean: a variance cannot turn negative.
void PushSum::read_training(flat::Tensors model, double gain) {
  const std::size_t length = flat::length(model.first(parameters_));
  flat::read_changes(model.first(parameters_), std::span(estimate_).first(length), gain);
  flat::read_changes(model.subspan(parameters_), std::span(estimate_).subspan(length), 1);
}

void PushSum::hear(const Edges& edges) {
  const std::span theirs = std::span(*edges.inbox).subspan(estimate_.size(), counted_.size());
  for (std::size_t i = 0; i < counted_.size(); ++i) counted_[i] = std::max(counted_[i], theirs[i]);
}

double PushSum::pace() const {
  const std::size_t size = quotas_.size();
  // A rank in finish() passes no news on, so that of the others may have stopped coming.
  const bool is_cut = size - 1 - active_.size() >= edges_.size();
  const double own = counted_[rank_];
  double slowest = own;
  double room = 1;
  for (std::size_t rank = 0; rank < size; ++rank) {
    if (is_active(static_cast<int>(rank))) {
      if (!is_cut) slowest = std::min(slowest, counted_[rank]);
    } else if (counted_[rank] > 0) {  // It is done. A pass over more samples takes more steps.
      const double due = counted_[rank] * std::max(1.0, quotas_[rank_] / quotas_[rank]);
      room = std::min(room, due + 1 - own);
    }
  }
  const auto delay = static_cast<double>(edges_.size() == 1 ? size : 2 * edges_.size());
  const double free = free_steps + delay + (free_part * slowest);
  return std::max(0.0, std::min(room, 2 - ((own - slowest) / free)));
}

/// A receive that is already posted lets a large share arrive while this rank trains.
void PushSum::listen(Edges& edges) {
  if (!edges.inbox)
    edges.inbox = std::make_shared<std::vector<double>>(estimate_.size() + counted_.size() + 1);
  const Call call = receive_call(std::span(*edges.inbox), edges.from, tags_.share, options_);
  edges.arrival = Access::start(group_, call, [alive = edges.inbox](const auto&) {});
}

bool PushSum::take(Edges& edges) {
  if (edges.arrival) edges.arrival->wait();
  const double weight = edges.inbox->back();
  if (weight == 0) {
    edges.arrival.reset();
    edges.inbox.reset();
    return false;
  }
  weight_ += weight;
  flat::blend(estimate_, std::span(*edges.inbox).first(estimate_.size()), weight / weight_);
  listen(edges);
  const Call call = send_call(std::span(&receipt, 1), edges.from, tags_.receipt, options_);
  std::ignore = Access::start(group_, call, [](const auto&) {});
  return true;
}

void PushSum::take_receipt(Edges& edges) {
  std::int64_t ignored = 0;
  group_.receive(std::span(&ignored, 1), edges.to, tags_.receipt, options_);
  edges.awaits_receipt = false;
}

void PushSum::give() {
  const double quota = quotas_[rank_];
  const double spare = std::min(weight_ / 2, weight_ - (least_weight * quota));
  if (spare < least_share * quota) return;
  for (std::size_t tried = 0; tried < edges_.size(); ++tried) {
    Edges& edges = edges_[turn_++ % edges_.size()];
    const auto to = static_cast<std::size_t>(edges.to);
    if (edges.awaits_receipt || !is_active(edges.to)) continue;
    // Weight that is stranded with a small rank would count for that rank.
    const double share = std::min(spare, std::max(quotas_[to], weight_ - quota));
    std::ignore = send(share_of(share), edges.to);  // Its receipt says that it came.
    weight_ -= share;
    edges.awaits_receipt = true;
    return;
  }
}

PushSum::Payload PushSum::share_of(double weight) const {
  auto share = std::make_shared<std::vector<double>>();
  share->reserve(estimate_.size() + counted_.size() + 1);
  share->assign(estimate_.begin(), estimate_.end());
  share->insert(share->end(), counted_.begin(), counted_.end());
  share->push_back(weight);
  return share;
}

Work PushSum::send(const Payload& share, int to) {
  const Call call = send_call(std::span(*share), to, tags_.share, options_);
  return Access::start(group_, call, [share](const auto&) {});
}

}  // namespace instep::detail
