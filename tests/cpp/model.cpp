#include "model.hpp"

#include <algorithm>
#include <deque>
#include <thread>

#include "call/summary.hpp"
#include "group/core.hpp"
#include "host/arena.hpp"
#include "instep/shared.hpp"

namespace instep::test {
namespace {

using detail::hash_with;

template <class T>
class TypedTrial final : public Trial {
 public:
  TypedTrial(Group& group, const Recipe& recipe)
      : recipe_(recipe), me_(group.rank()), size_(group.size()), root_(recipe.root % size_) {
    const Operation operation = recipe.operation;
    std::vector<std::size_t> sent;
    sent.reserve(static_cast<std::size_t>(size_));
    std::vector<std::size_t> received;
    for (int peer = 0; peer < (detail::sends_blocks(operation) ? size_ : 1); ++peer) {
      sent.push_back(append(input_, block(me_, peer)));
    }
    if (detail::reduces(operation)) {
      append(expected_, operation == Operation::reduce && me_ != root_ ? input_ : reduced());
    } else if (detail::only_root_sends(operation)) {
      append(expected_, block(root_, me_));
    } else if (operation != Operation::barrier &&
               (operation != Operation::gather || me_ == root_)) {
      for (int peer = 0; peer < size_; ++peer)
        received.push_back(append(expected_, block(peer, me_)));
    }
    const bool in_place = operation == Operation::reduce || operation == Operation::all_reduce ||
                          (operation == Operation::broadcast && me_ == root_);
    output_ = in_place ? input_ : std::vector<T>(expected_.size(), guard);
    output_.push_back(guard);
    expected_.push_back(guard);
    const std::span input = placed(input_, shared_input_, 0);
    result_ = placed(output_, shared_output_, 1);
    const std::span output = result_.first(result_.size() - 1);
    call(group, input, recipe.uneven ? ConstBlocks(input, sent) : ConstBlocks(input), output,
         recipe.uneven && !received.empty() ? Blocks(output, received) : Blocks(output));
  }

  void check() override {
    if (work_) work_->wait();
    const auto wrong = std::ranges::mismatch(result_, expected_).in1;
    if (wrong == result_.end()) return;
    throw std::logic_error(std::string(name_of(recipe_.operation)) + " of " +
                           std::to_string(recipe_.bytes) + " bytes is wrong at element " +
                           std::to_string(wrong - result_.begin()));
  }

 private:
  static constexpr T guard = 99;

  static std::size_t append(std::vector<T>& to, const std::vector<T>& values) {
    to.insert(to.end(), values.begin(), values.end());
    return values.size();
  }

  /// `values`, or a copy that starts a few elements into `shared`.
  std::span<T> placed(std::vector<T>& values, Shared<T>& shared, std::uint64_t side) const {
    const std::uint64_t draw = hash_with(recipe_.seed + side, static_cast<std::uint64_t>(me_));
    if (recipe_.memory == Memory::ordinary || (recipe_.memory == Memory::mixed && draw % 2 == 0)) {
      return values;
    }
    shared = Shared<T>(values.size() + (draw % 5));
    const std::span view = std::span(shared).last(values.size());
    std::ranges::copy(values, view.begin());
    return view;
  }

  [[nodiscard]] std::vector<T> block(int from, int to) const {
    const Operation operation = recipe_.operation;
    const auto pair = [&](int sender, int receiver) {
      return hash_with(hash_with(recipe_.seed, static_cast<std::uint64_t>(sender)),
                       static_cast<std::uint64_t>(receiver));
    };
    if (!detail::sends_blocks(operation)) to = 0;
    std::size_t count = recipe_.bytes / sizeof(T);
    if (recipe_.uneven && (detail::sends_blocks(operation) || detail::receives_blocks(operation))) {
      count = count * (pair(detail::reduces(operation) ? 0 : from, to) % 4) / 3;
    }
    std::vector<T> values(count);
    for (std::uint64_t state = pair(from, to); T& value : values) {
      state = (state * 6364136223846793005U) + 1;
      value = static_cast<T>(state >> (recipe_.op == Op::product ? 62U : 50U));
      if (recipe_.rounds) value = static_cast<T>(value / 7);
    }
    return values;
  }

  [[nodiscard]] std::vector<T> reduced() const {
    std::vector<T> total = block(0, me_);
    for (int rank = 1; rank < size_; ++rank) {
      std::ranges::transform(total, block(rank, me_), total.begin(), [&](T a, T b) {
        if (recipe_.op == Op::product) return static_cast<T>(a * b);
        if (recipe_.op == Op::min) return std::min(a, b);
        return recipe_.op == Op::max ? std::max(a, b) : static_cast<T>(a + b);
      });
    }
    if (recipe_.op == Op::average) {
      for (T& value : total) value /= static_cast<T>(size_);
    }
    return total;
  }

  void call(Group& g, ConstBuffer in, const ConstBlocks& ins, Buffer out, const Blocks& outs) {
    const auto either = [&](auto blocking, auto asynchronous) {
      if (!recipe_.asynchronous) return blocking();
      work_ = asynchronous();
    };
    const Op op = recipe_.op;
    switch (recipe_.operation) {
      case Operation::broadcast:
        return either([&] { g.broadcast(out, root_); },
                      [&] { return g.broadcast_async(out, root_); });
      case Operation::reduce:
        return either([&] { g.reduce(out, op, root_); },
                      [&] { return g.reduce_async(out, op, root_); });
      case Operation::all_reduce:
        return either([&] { g.all_reduce(out, op); }, [&] { return g.all_reduce_async(out, op); });
      case Operation::gather:
        return either([&] { g.gather(in, outs, root_); },
                      [&] { return g.gather_async(in, outs, root_); });
      case Operation::all_gather:
        return either([&] { g.all_gather(in, outs); },
                      [&] { return g.all_gather_async(in, outs); });
      case Operation::scatter:
        return either([&] { g.scatter(ins, out, root_); },
                      [&] { return g.scatter_async(ins, out, root_); });
      case Operation::reduce_scatter:
        return either([&] { g.reduce_scatter(ins, out, op); },
                      [&] { return g.reduce_scatter_async(ins, out, op); });
      case Operation::all_to_all:
        return either([&] { g.all_to_all(ins, outs); },
                      [&] { return g.all_to_all_async(ins, outs); });
      default:
        return either([&] { g.barrier(); }, [&] { return g.barrier_async(); });
    }
  }

  Recipe recipe_;
  int me_;
  int size_;
  int root_;
  std::vector<T> input_;
  std::vector<T> output_;
  Shared<T> shared_input_;
  Shared<T> shared_output_;
  std::span<T> result_;
  std::vector<T> expected_;
  std::optional<Work> work_;
};

template <class Options>
auto one_of(std::mt19937_64& random, const Options& options) {
  return options[random() % options.size()];
}

void send_around(Group& group, std::size_t bytes, std::uint64_t seed) {
  const auto message = [&](int from) {
    std::vector<std::uint8_t> values(bytes);
    for (auto next = seed + static_cast<std::uint64_t>(from); auto& value : values) {
      value = static_cast<std::uint8_t>(next++ % 251);
    }
    return values;
  };
  const int before = (group.rank() + group.size() - 1) % group.size();
  const auto sent = message(group.rank());
  std::vector<std::uint8_t> received(bytes);
  const Work sending = group.send_async(std::span(sent), (group.rank() + 1) % group.size());
  const int source = group.receive(std::span(received), seed % 2 == 0 ? any_source : before);
  sending.wait();
  if (source != before || received != message(before)) throw std::logic_error("a message is wrong");
}

}  // namespace

Recipe Recipe::random(std::mt19937_64& random, std::size_t most_bytes) {
  namespace tuning = detail::tuning;
  const std::array thresholds{std::size_t{0},        std::size_t{32},
                              tuning::cache_line,    sizeof(detail::Signal::payload),
                              tuning::one_way.least, tuning::sliced_all_reduce_from,
                              tuning::eager_message, tuning::two_way.most,
                              tuning::crowded.most,  tuning::network_chunk,
                              tuning::in_place_from, tuning::crowded_in_place_from};
  std::size_t bytes = most_bytes + 1;
  while (bytes > most_bytes) bytes = one_of(random, thresholds);
  Recipe recipe{
      .operation = one_of(random, collectives),
      .dtype =
          one_of(random, std::array{DType::uint8, DType::int32, DType::float32, DType::float64}),
      .op =
          one_of(random, std::array{Op::sum, Op::sum, Op::product, Op::min, Op::max, Op::average}),
      .root = static_cast<int>(random() % 64),
      .bytes = std::max<std::size_t>(bytes + (random() % 17), 8) - 8,
      .uneven = random() % 2 == 0,
      .asynchronous = random() % 3 == 0,
      .memory = one_of(random, std::array{Memory::ordinary, Memory::shared, Memory::mixed}),
      .seed = random()};
  if (recipe.op == Op::average) recipe.dtype = DType::float64;
  return recipe;
}

std::unique_ptr<Trial> Trial::start(Group& group, const Recipe& recipe) {
  if (recipe.dtype == DType::uint8)
    return std::make_unique<TypedTrial<std::uint8_t>>(group, recipe);
  if (recipe.dtype == DType::int32)
    return std::make_unique<TypedTrial<std::int32_t>>(group, recipe);
  if (recipe.dtype == DType::float64) return std::make_unique<TypedTrial<double>>(group, recipe);
  return std::make_unique<TypedTrial<float>>(group, recipe);
}

void run_random_program(Group& world, std::uint64_t seed, std::int64_t calls,
                        std::size_t most_bytes) {
  std::mt19937_64 shared(seed);
  std::mt19937_64 own(hash_with(seed, static_cast<std::uint64_t>(world.rank())));
  const bool one_host = detail::Access::core(world).parts().hosts.size() == 1;
  std::vector<std::optional<Group>> groups{world};
  while (one_host && groups.size() < 3) {
    std::vector<int> ranks = detail::Access::core(world).group_state().everyone();
    std::ranges::shuffle(ranks, shared);
    ranks.resize(1 + (shared() % ranks.size()));
    groups.push_back(world.subgroup(ranks));
  }
  std::deque<std::unique_ptr<Trial>> open;
  for (std::int64_t call = 0; call < calls; ++call) {
    Recipe recipe = Recipe::random(shared, shared() % 16 == 0 ? most_bytes : most_bytes / 16);
    recipe.rounds = one_host && recipe.op != Op::product;
    std::optional<Group>& group = groups[shared() % groups.size()];
    const bool is_message = shared() % 8 == 0;
    if (own() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 2000));
    if (group && is_message) send_around(*group, recipe.bytes, recipe.seed);
    if (group && !is_message) open.push_back(Trial::start(*group, recipe));
    for (; open.size() > (call + 1 == calls ? 0 : own() % 6); open.pop_front())
      open.front()->check();
  }
}

}  // namespace instep::test
