#include "host/shared_pool.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

#include "call/tuning.hpp"
#include "instep/shared.hpp"
#include "os/fd.hpp"

namespace instep::detail {
namespace {

std::shared_ptr<std::byte> ordinary_bytes(std::size_t bytes) {
  constexpr std::align_val_t alignment{tuning::cache_line};
  return {static_cast<std::byte*>(::operator new(bytes, alignment)),
          [=](std::byte* memory) { ::operator delete(memory, alignment); }};
}

}  // namespace

struct SharedPool::State {
  struct Idle {
    std::size_t bytes;
    std::shared_ptr<std::byte> memory;
  };

  /// A forked child may find the mutex locked for ever.
  [[nodiscard]] bool is_inherited() const { return generation != os::fork_generation(); }

  std::shared_ptr<std::byte> reuse(std::size_t bytes) {
    const std::scoped_lock lock(mutex);
    if (const auto size = recurs.find(bytes); size != recurs.end()) size->second = true;
    const auto found = std::ranges::find(idle, bytes, &Idle::bytes);
    if (found == idle.end()) return nullptr;
    std::shared_ptr<std::byte> memory = std::move(found->memory);
    idle.erase(found);
    idle_bytes -= bytes;
    return memory;
  }

  void note_use(std::size_t bytes) {
    const std::scoped_lock lock(mutex);
    used_bytes += bytes;
    most_used_bytes = std::max(most_used_bytes, used_bytes);
  }

  void put_back(Idle block) {
    const std::scoped_lock lock(mutex);
    used_bytes -= block.bytes;
    if (!recurs[block.bytes]) return;
    idle_bytes += block.bytes;
    idle.push_front(std::move(block));
    for (; idle_bytes > 2 * most_used_bytes; idle.pop_back()) idle_bytes -= idle.back().bytes;
  }

  const unsigned generation = os::fork_generation();
  std::mutex mutex;
  std::list<Idle> idle;                // The latest first.
  std::map<std::size_t, bool> recurs;  // For each size that has been released.
  std::size_t idle_bytes = 0;
  std::size_t used_bytes = 0;
  std::size_t most_used_bytes = 0;
};

SharedPool::SharedPool() : state_(std::make_shared<State>()) {}

std::shared_ptr<std::byte> SharedPool::take(std::size_t bytes) const {
  if (bytes < tuning::in_place_from || state_->is_inherited()) return ordinary_bytes(bytes);
  std::shared_ptr<std::byte> memory = state_->reuse(bytes);
  try {
    if (!memory) memory = allocate_shared_bytes(bytes);
  } catch (const std::bad_alloc&) {
    return ordinary_bytes(bytes);
  }
  state_->note_use(bytes);
  std::byte* const address = memory.get();
  return {address, [pool = std::weak_ptr(state_), bytes, memory](std::byte*) mutable {
            const auto state = pool.lock();
            if (state && !state->is_inherited()) state->put_back({bytes, std::move(memory)});
          }};
}

}  // namespace instep::detail
