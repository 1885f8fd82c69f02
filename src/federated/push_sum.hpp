// Gossip by push-sum (Kempe et al., 2003), in which nobody waits.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "federated/flat.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// A rank holds a weight, at first its quota, and an estimate of the mean; their product is its
/// mass. It gives away up to half at a time; the sum over the ranks and the shares in flight never
/// changes. The quotas follow the ranks' samples, and are 1 on average.
class PushSum {
 public:
  struct Tags {
    std::int64_t share, receipt, notice;
  };

  /// Shares go to the ranks `hops` further on, in turn. Each edge carries one share at a time.
  /// A model's first `parameters` tensors are trained; the rest are buffers.
  PushSum(Group group, const std::vector<int>& hops, std::vector<double> samples,
          std::size_t parameters, Tags tags, CallOptions options);

  /// Local. The estimate takes the changes in `model` and the shares that have come, and `model`
  /// becomes the estimate. False, with nothing done, if `model` has diverged.
  bool step(flat::Tensors model);

  /// Local. Tells the others that this rank takes no more steps; finish() does so at the latest.
  void give_notice();

  /// Collective. Every `model` becomes the mean, from which stepping may start again.
  void finish(flat::Tensors model);

  [[nodiscard]] double weight() const { return weight_; }
  /// The first tensor that step() would refuse.
  [[nodiscard]] std::optional<std::size_t> find_diverged(flat::Tensors model) const;

  /// Takes `model` as the estimate, whatever it holds.
  void start_from(flat::Tensors model);

 private:
  /// The estimate, then `counted_`, then the weight. The weight 0 closes an edge.
  using Payload = std::shared_ptr<std::vector<double>>;

  struct Edges {
    int to;
    int from;
    bool awaits_receipt = false;
    Payload inbox = nullptr;
    std::optional<Work> arrival = std::nullopt;
  };

  void read_training(flat::Tensors model, double gain);
  void hear(const Edges& edges);
  void take_notice(int rank);
  [[nodiscard]] bool is_active(int rank) const;
  /// From 0 to 1: how much of its training a rank may keep, given how far the others have come.
  [[nodiscard]] double pace() const;
  void listen(Edges& edges);
  /// Mixes in the share that has come. False if it closed the edge.
  bool take(Edges& edges);
  void take_receipt(Edges& edges);
  void give();
  [[nodiscard]] Payload share_of(double weight) const;
  Work send(const Payload& share, int to);

  Group group_;
  std::size_t rank_;
  std::vector<double> quotas_;
  std::size_t parameters_;
  Tags tags_;
  CallOptions options_;
  std::vector<Edges> edges_;
  std::size_t turn_ = 0;
  std::vector<double> estimate_;
  std::vector<double> counted_;  ///< How many steps of each rank have counted, as far as is known.
  std::vector<int> active_;      ///< The other ranks that have given no notice.
  bool has_given_notice_ = false;
  double weight_ = 1;
};

}  // namespace instep::detail
