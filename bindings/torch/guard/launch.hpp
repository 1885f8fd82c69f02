// A call's way through the guard: told to the peers, launched, and then followed.
#pragma once

#include "arguments.hpp"
#include "guarded_work.hpp"

namespace instep::adapter {

/// The keys that remain for a kernel on BackendSelect to pass a call on to.
inline c10::DispatchKeySet keys_below(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Whether this thread is inside a backend's launch, whose reads are the backend's own affair.
bool is_launching();

/// The kernel of one of c10d's operators.
class GuardedOperator final : public c10::OperatorKernel {
 public:
  explicit GuardedOperator(const Signature& signature) : signature_(signature) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const;

 private:
  Signature signature_;
};

/// Sets GuardedCall::subject for this thread's collectives, and returns the earlier one.
std::string exchange_subject(std::string text);

/// The calls that a graph of a device holds. They count when it is replayed, since one rank may
/// replay a graph while another still runs the same calls one by one.
class GraphCalls final : public torch::CustomClassHolder {
 public:
  /// Collects the calls of all threads from now on.
  static void begin_capture();
  /// Null if there were none.
  static c10::intrusive_ptr<GraphCalls> end_capture();
  static void add(std::shared_ptr<detail::GuardedGroup> group, detail::GuardedCall call,
                  c10::Device device);

  void begin_replay();
  void end_replay();

 private:
  std::weak_ptr<GuardedJob> job_ = GuardedJob::current();
  std::vector<std::pair<std::shared_ptr<detail::GuardedGroup>, detail::GuardedCall>> calls_;
  std::optional<c10::Device> device_;
  std::optional<Batch> replay_;
};

}  // namespace instep::adapter
