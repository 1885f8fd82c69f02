// Gossip by push-sum (Kempe et al., 2003), in which nobody waits.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "federated/flat.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// A rank holds a weight, at first 1, and an estimate of the mean; their product is its mass. It
/// gives away up to half at a time; the sum over the ranks and the shares in flight never changes.
class PushSum {
 public:
  /// Shares go to the ranks `hops` further on, in turn. Each edge carries one share at a time.
  /// A model's first `parameters` tensors are trained; the rest are buffers.
  PushSum(Group group, const std::vector<int>& hops, std::size_t parameters, std::int64_t share_tag,
          std::int64_t receipt_tag, CallOptions options);

  /// Local. The estimate takes the changes in `model` and the shares that have come, and `model`
  /// becomes the estimate. False, with nothing done, if `model` has diverged.
  bool step(flat::Tensors model);

  /// Collective. Every `model` becomes the mean, from which stepping may start again.
  void finish(flat::Tensors model);

  [[nodiscard]] double weight() const { return weight_; }
  /// The first tensor that step() would refuse.
  [[nodiscard]] std::optional<std::size_t> find_diverged(flat::Tensors model) const;

  /// Takes `model` as the estimate, whatever it holds.
  void start_from(flat::Tensors model);

 private:
  /// The estimate, then the weight. The weight 0 closes an edge.
  using Payload = std::shared_ptr<std::vector<double>>;

  struct Edges {
    int to;
    int from;
    bool awaits_receipt = false;
    Payload inbox = nullptr;
    std::optional<Work> arrival = std::nullopt;
  };

  void read_training(flat::Tensors model, double gain);
  void listen(Edges& edges);
  /// Mixes in the share that has come. False if it closed the edge.
  bool take(Edges& edges);
  void take_receipt(Edges& edges);
  void give();
  [[nodiscard]] Payload share_of(double weight) const;
  Work send(const Payload& share, int to);

  Group group_;
  std::size_t parameters_;
  std::int64_t share_tag_;
  std::int64_t receipt_tag_;
  CallOptions options_;
  std::vector<Edges> edges_;
  std::size_t turn_ = 0;
  std::vector<double> estimate_;
  double weight_ = 1;
};

}  // namespace instep::detail
