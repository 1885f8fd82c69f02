#include "instep/detail/runtime.hpp"

#include <atomic>

namespace instep::detail {
namespace {

std::atomic<Runtime*>& current() {
  static auto* const plain = new Runtime;  // Never destroyed: threads outlive main().
  static std::atomic<Runtime*> instance{plain};
  return instance;
}

}  // namespace

// Release and acquire, so that a thread that sees the pointer sees the object.
Runtime& runtime() { return *current().load(std::memory_order_acquire); }
void set_runtime(Runtime& embedding) { current().store(&embedding, std::memory_order_release); }

}  // namespace instep::detail
