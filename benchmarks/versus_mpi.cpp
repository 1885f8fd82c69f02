// instep and MPI in the same processes, taking turns: mpirun -n RANKS versus_mpi [OPERATION
// [BYTES]]
//
// Prints a line of CSV for each turn of each contender. A size is a rank's whole buffer, or 4 bytes
// a block where that is more. Before each call the input is written anew, and after it every
// element of the result is verified.
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <instep/instep.hpp>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Floats = std::span<float>;
using instep::Op;

constexpr auto sizes =
    std::to_array<std::size_t>({4, 4 << 10, 64 << 10, 1 << 20, 25 << 20, 256 << 20});
constexpr std::size_t largest_in_cache = 1 << 20;

/// Small whole numbers, so that sums are exact in any order.
float value_of(int rank, std::size_t index, int turn) {
  return static_cast<float>(static_cast<int>(index & 1023U) + rank + (turn & 63));
}

constexpr std::size_t line = 64 / sizeof(float);

/// To a cache line, as torch's tensors are. At some other offsets glibc's memcpy is very slow.
Floats aligned(Floats memory) {
  return memory.subspan(-reinterpret_cast<std::uintptr_t>(memory.data()) / sizeof(float) % line);
}

struct Contender {
  std::string name;
  Floats input;
  std::function<void()> call;
  /// Tells whether the result of turn `turn` is right.
  std::function<bool(int turn)> verify;
};

/// instep, MPI, and perhaps a local loop that shows the limit.
using Contest = std::vector<Contender>;

/// Memory of each rank that all can reach, through neither library.
class Window {
 public:
  explicit Window(std::size_t bytes) {
    void* own = nullptr;
    MPI_Win_allocate_shared(static_cast<MPI_Aint>(bytes), 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                            static_cast<void*>(&own), &window_);
    std::memset(own, 0, bytes);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() {
    if (std::uncaught_exceptions() == 0) MPI_Win_free(&window_);  // It would wait for all ranks.
  }

  template <class T>
  [[nodiscard]] std::span<T> of(int rank) const {
    MPI_Aint bytes = 0;
    int unit = 1;
    T* data = nullptr;
    MPI_Win_shared_query(window_, rank, &bytes, &unit, static_cast<void*>(&data));
    return {data, static_cast<std::size_t>(bytes) / sizeof(T)};
  }

 private:
  MPI_Win window_{};
};

/// A word that ranks 0 and 1 pass back and forth.
class Flag {
 public:
  explicit Flag(int rank) : rank_(rank) {}

  /// The seconds that one pass takes. They show whether the two cores share a cache.
  double latency() {
    constexpr int passes = 200;
    pass(4);  // Until both ranks are here.
    const Clock::time_point start = Clock::now();
    pass(passes);
    return std::chrono::duration<double>(Clock::now() - start).count() / passes;
  }

 private:
  void pass(int times) {
    const std::atomic_ref word(*word_);  // Relaxed: it guards no data.
    for (const int end = passed_ + times; passed_ < end; ++passed_) {
      if (passed_ % 2 != rank_) continue;
      while (word.load(std::memory_order_relaxed) != passed_) {
      }
      word.store(passed_ + 1, std::memory_order_relaxed);
    }
  }

  int rank_;
  int passed_ = 0;
  Window window_{4096};
  int* word_ = window_.of<int>(0).data();
};

class Bench {
 public:
  explicit Bench(instep::Group world)
      : world_(std::move(world)), me_(world_.rank()), ranks_(world_.size()), flag_(me_) {}

  void run(const std::string& operation, std::size_t bytes) {
    const auto ranks = static_cast<std::size_t>(ranks_);
    count_ = bytes / sizeof(float);
    block_ = std::max<std::size_t>(1, count_ / ranks);
    const std::size_t length = std::max(count_, block_ * ranks);
    std::vector<float> input_memory(length + line, 0);
    std::vector<float> output_memory(length + line, 1);
    const Floats input = aligned(input_memory).first(length);
    const Floats output = aligned(output_memory).first(length);
    instep::Shared<float> shared_input(length);
    instep::Shared<float> shared_output(length);
    Contest contest = contest_of(operation, input, output);
    if (operation != "barrier" && operation != "ping_pong") {
      contest.push_back(contest_of(operation, shared_input, shared_output).front());
      contest.back().name = "shared";
    }
    // The cores' limit: an all-reduce of ordinary memory reads as much from other cores.
    const Window window(operation == "all_reduce" && bytes <= largest_in_cache ? bytes + 64 : 64);
    if (operation == "all_reduce" && bytes <= largest_in_cache) {
      contest.push_back(reading_a_peer(window, input.first(count_)));
    }
    const int rounds = bytes <= (1U << 20U) ? 20 : 5;
    int burst = bytes <= (64U << 10U) ? 100 : 20;
    if (bytes > (1U << 20U)) burst = bytes > (25U << 20U) ? 1 : 4;
    for (int round = 0; round <= rounds; ++round) {
      for (const Contender& contender : contest) {
        const double before = latency();
        const double seconds = median_of(contender, burst);
        const double after = latency();
        if (me_ != 0 || round == 0) continue;  // The first round warms up.
        std::cout << operation << ',' << bytes << ',' << contender.name << ',' << seconds << ','
                  << before << ',' << after << '\n';
      }
    }
  }

 private:
  [[nodiscard]] bool is_crowded() const { return ranks_ > ::sysconf(_SC_NPROCESSORS_ONLN); }
  double latency() { return is_crowded() || me_ > 1 ? 0 : flag_.latency(); }

  /// Of the slowest rank's times.
  double median_of(const Contender& contender, int calls) {
    std::vector<double> times(static_cast<std::size_t>(calls));
    for (double& taken : times) taken = time_one(contender, ++turn_);
    world_.all_reduce(std::span(times), Op::max);
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  /// Ranks start at one instant of the host's clock, so that no library's barrier gives anybody a
  /// head start; each rank's time runs from that instant.
  double time_one(const Contender& contender, int turn) {
    const Floats input = contender.input;
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = value_of(me_, i, turn);
    const Clock::time_point start = common_instant();
    contender.call();
    const std::chrono::duration<double> taken = Clock::now() - start;
    world_.barrier();  // So that verifying takes no core from a rank that is still in the call.
    if (!contender.verify(turn)) throw std::logic_error(contender.name + " gave a wrong result");
    return taken.count();
  }

  Clock::time_point common_instant() {
    const bool crowded = is_crowded();
    const auto lead = std::chrono::microseconds(crowded ? 25 * ranks_ : 3);
    world_.barrier();
    auto ticks = (Clock::now() + lead).time_since_epoch().count();
    world_.all_reduce(std::span(&ticks, 1), Op::max);
    const Clock::time_point start{Clock::duration(ticks)};
    while (Clock::now() < start) {
      if (crowded) std::this_thread::yield();
    }
    return start;
  }

  template <class Expected>
  static auto holds(Floats result, Expected expected) {
    return [=](int turn) {
      std::size_t wrong = 0;
      for (std::size_t i = 0; i < result.size(); ++i)
        wrong += result[i] != expected(i, turn) ? 1 : 0;
      return wrong == 0;
    };
  }

  /// Block `from` of the output is rank `from`'s input from `offset` on.
  [[nodiscard]] auto holds_blocks(Floats output, std::size_t offset) {
    return [this, output, offset](int turn) {
      bool right = true;
      for (int from = 0; from < ranks_; ++from) {
        const Floats block = output.subspan(static_cast<std::size_t>(from) * block_, block_);
        right = right && holds(block, [=](std::size_t i, int t) {
                  return value_of(from, offset + i, t);
                })(turn);
      }
      return right;
    };
  }

  [[nodiscard]] auto sum_from(std::size_t offset) const {
    return [ranks = static_cast<float>(ranks_), offset](std::size_t i, int turn) {
      return (value_of(0, offset + i, turn) * ranks) + (ranks * (ranks - 1) / 2);
    };
  }

  static Contest between(Floats input, const std::function<bool(int)>& verify,
                         std::function<void()> ours, std::function<void()> theirs) {
    return {{"instep", input, std::move(ours), verify}, {"mpi", input, std::move(theirs), verify}};
  }

  Contest contest_of(const std::string& operation, Floats input, Floats output) {
    const Floats data = input.first(count_);
    const Floats blocks = input.first(block_ * static_cast<std::size_t>(ranks_));
    const Floats out = output.first(blocks.size());
    const auto count = static_cast<int>(count_);
    const auto block = static_cast<int>(block_);
    const std::size_t own = static_cast<std::size_t>(me_) * block_;
    if (operation == "all_reduce") {
      Contest contest = between(
          data, holds(data, sum_from(0)), [=, this] { world_.all_reduce(data, Op::sum); },
          [=] {
            MPI_Allreduce(MPI_IN_PLACE, data.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
          });
      contest.push_back(
          {"x += y", data,
           [data, y = output.data()] {
             for (std::size_t i = 0; i < data.size(); ++i) data[i] += y[i];
           },
           holds(data, [me = me_](std::size_t i, int turn) { return value_of(me, i, turn) + 1; })});
      return contest;
    }
    if (operation == "broadcast") {
      Contest contest = between(
          data, holds(data, [](std::size_t i, int turn) { return value_of(0, i, turn); }),
          [=, this] { world_.broadcast(data, 0); },
          [=] { MPI_Bcast(data.data(), count, MPI_FLOAT, 0, MPI_COMM_WORLD); });
      const Floats copy = output.first(count_);
      contest.push_back(
          {"memcpy", data, [=] { std::memcpy(copy.data(), data.data(), data.size_bytes()); },
           holds(copy, [me = me_](std::size_t i, int turn) { return value_of(me, i, turn); })});
      return contest;
    }
    if (operation == "all_gather") {
      return between(
          blocks.first(block_), holds_blocks(out, 0),
          [=, this] { world_.all_gather(blocks.first(block_), out); },
          [=] {
            MPI_Allgather(blocks.data(), block, MPI_FLOAT, out.data(), block, MPI_FLOAT,
                          MPI_COMM_WORLD);
          });
    }
    if (operation == "reduce_scatter") {
      return between(
          blocks, holds(out.first(block_), sum_from(own)),
          [=, this] { world_.reduce_scatter(blocks, out.first(block_), Op::sum); },
          [=] {
            MPI_Reduce_scatter_block(blocks.data(), out.data(), block, MPI_FLOAT, MPI_SUM,
                                     MPI_COMM_WORLD);
          });
    }
    if (operation == "all_to_all") {
      return between(
          blocks, holds_blocks(out, own), [=, this] { world_.all_to_all(blocks, out); },
          [=] {
            MPI_Alltoall(blocks.data(), block, MPI_FLOAT, out.data(), block, MPI_FLOAT,
                         MPI_COMM_WORLD);
          });
    }
    if (operation == "ping_pong") return ping_pong(data, output.first(count_));
    return between(
        {}, [](int) { return true; },  // A barrier has no result.
        [this] { world_.barrier(); }, [] { MPI_Barrier(MPI_COMM_WORLD); });
  }

  /// A plain copy of what another core has just written, without any flag or check.
  [[nodiscard]] Contender reading_a_peer(const Window& window, Floats copy) const {
    const int peer = me_ ^ 1;
    const Floats theirs = aligned(window.of<float>(peer)).first(count_);
    return {"a peer's memory", aligned(window.of<float>(me_)).first(count_),
            [=] { std::memcpy(copy.data(), theirs.data(), copy.size_bytes()); },
            holds(copy, [=](std::size_t i, int turn) { return value_of(peer, i, turn); })};
  }

  /// Each even rank's data goes to the next rank and back.
  Contest ping_pong(Floats data, Floats back) {
    const int partner = me_ ^ 1;
    const bool serves = me_ % 2 == 0;
    const auto rally = [=](auto send, auto receive) {
      return [=] {
        if (serves) send(data);
        receive(back);
        if (!serves) send(back);
      };
    };
    const auto count = static_cast<int>(count_);
    return between(
        data,
        holds(back,
              [server = me_ & ~1](std::size_t i, int turn) { return value_of(server, i, turn); }),
        rally([=, this](Floats x) { world_.send(x, partner); },
              [=, this](Floats x) { world_.receive(x, partner); }),
        rally([=](Floats x) { MPI_Send(x.data(), count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD); },
              [=](Floats x) {
                MPI_Recv(x.data(), count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
              }));
  }

  instep::Group world_;
  int me_;
  int ranks_;
  Flag flag_;
  int turn_ = 0;
  std::size_t count_ = 0;
  std::size_t block_ = 0;
};

void run_all(const std::vector<std::string>& only) {
  Bench bench(instep::Group::from_environment());
  for (const std::string operation : {"barrier", "all_reduce", "broadcast", "all_gather",
                                      "reduce_scatter", "all_to_all", "ping_pong"}) {
    if (!only.empty() && operation != only[0]) continue;
    if (operation == "barrier" || only.size() > 1) {
      bench.run(operation, only.size() > 1 ? std::stoul(only[1]) : 0);
      continue;
    }
    for (const std::size_t bytes : sizes) bench.run(operation, bytes);
  }
}

}  // namespace

int main(int count, char** arguments) try {
  MPI_Init(&count, &arguments);
  run_all({arguments + 1, arguments + count});
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
