#include "federated/push_sum.hpp"

#include <algorithm>
#include <tuple>

#include "group/core.hpp"

namespace instep::detail {
namespace {

/// A rank keeps at least this weight. One that runs ahead of its peers would halve towards 0
/// otherwise, and its training would count for nothing.
constexpr double least_weight = 0.5;
constexpr double least_share = 1.0 / 16;  // A smaller one is not worth a message.

/// From 2 on, training that reaches a local optimum between steps would oscillate.
constexpr double largest_gain = 1.5;

constexpr std::int64_t receipt = 0;

}  // namespace

PushSum::PushSum(Group group, const std::vector<int>& hops, std::size_t parameters,
                 std::int64_t share_tag, std::int64_t receipt_tag, CallOptions options)
    : group_(std::move(group)),
      parameters_(parameters),
      share_tag_(share_tag),
      receipt_tag_(receipt_tag),
      options_(std::move(options)) {
  const int size = group_.size();
  for (const int hop : hops) {
    edges_.push_back({(group_.rank() + hop) % size, (group_.rank() + size - hop) % size});
  }
}

void PushSum::start_from(flat::Tensors model) {
  estimate_.resize(flat::length(model));
  flat::read(model, estimate_);
  weight_ = 1;
}

std::optional<std::size_t> PushSum::find_diverged(flat::Tensors model) const {
  return flat::find_diverged(model, estimate_);
}

bool PushSum::step(flat::Tensors model) {
  if (find_diverged(model)) return false;
  std::vector<Edges*> ready;
  double coming = 0;
  for (Edges& edges : edges_) {
    if (!edges.arrival) listen(edges);
    // Besides looking, this moves what has come, and names a peer that has died.
    if (Access::core(group_).probe({edges.to}, receipt_tag_, false, options_)) take_receipt(edges);
    if (!edges.arrival || !edges.arrival->done()) continue;
    edges.arrival->wait();                   // For its error.
    if (edges.inbox->back() == 0) continue;  // A closing share stays there for finish().
    coming += edges.inbox->back();
    ready.push_back(&edges);
  }
  // Shares in flight do not train, so the gain 1 / weight_ would add the whole change to the mass.
  // It is capped so that, after mixing, the model has not moved further than training took it.
  read_training(model, std::min(std::min(weight_ + coming, 1.0) / weight_, largest_gain));
  for (Edges* const edges : ready) take(*edges);
  give();
  flat::write(estimate_, model);
  return true;
}

void PushSum::finish(flat::Tensors model) {
  Payload closing;
  const auto allocate = [&] {
    closing = share_of(0);
    for (Edges& edges : edges_) {
      if (!edges.arrival) listen(edges);
    }
  };
  agree_on(group_, allocate, options_);
  read_training(model, 1 / weight_);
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

/// A receive that is already posted lets a large share arrive while this rank trains.
void PushSum::listen(Edges& edges) {
  if (!edges.inbox) edges.inbox = std::make_shared<std::vector<double>>(estimate_.size() + 1);
  const Call call = receive_call(std::span(*edges.inbox), edges.from, share_tag_, options_);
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
  const Call call = send_call(std::span(&receipt, 1), edges.from, receipt_tag_, options_);
  std::ignore = Access::start(group_, call, [](const auto&) {});
  return true;
}

void PushSum::take_receipt(Edges& edges) {
  std::int64_t ignored = 0;
  group_.receive(std::span(&ignored, 1), edges.to, receipt_tag_, options_);
  edges.awaits_receipt = false;
}

void PushSum::give() {
  const double share = std::min(weight_ / 2, weight_ - least_weight);
  if (share < least_share) return;
  for (std::size_t tried = 0; tried < edges_.size(); ++tried) {
    Edges& edges = edges_[turn_++ % edges_.size()];
    if (edges.awaits_receipt) continue;
    std::ignore = send(share_of(share), edges.to);  // Its receipt says that it came.
    weight_ -= share;
    edges.awaits_receipt = true;
    return;
  }
}

PushSum::Payload PushSum::share_of(double weight) const {
  auto share = std::make_shared<std::vector<double>>();
  share->reserve(estimate_.size() + 1);
  share->assign(estimate_.begin(), estimate_.end());
  share->push_back(weight);
  return share;
}

Work PushSum::send(const Payload& share, int to) {
  const Call call = send_call(std::span(*share), to, share_tag_, options_);
  return Access::start(group_, call, [share](const auto&) {});
}

}  // namespace instep::detail
