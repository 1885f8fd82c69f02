// instep and MPI in the same processes, taking turns: mpirun -n RANKS versus_mpi [OPERATION
// [BYTES]]
//
// Prints CSV. A size is a rank's whole buffer, or 4 bytes a block where that is more. Before each
// call the input is written anew, and after it every element of the result is verified.
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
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

/// Small whole numbers, so that sums are exact in any order.
float value_of(int rank, std::size_t index, int turn) {
  return static_cast<float>(static_cast<int>(index & 1023U) + rank + (turn & 63));
}

struct Contender {
  std::string name;
  std::function<void()> call;
  /// Tells whether the result of turn `turn` is right.
  std::function<bool(int turn)> verify;
};

struct Contest {
  std::size_t input_count;
  std::vector<Contender> contenders;
};

class Bench {
 public:
  explicit Bench(instep::Group world)
      : world_(std::move(world)), me_(world_.rank()), ranks_(world_.size()) {}

  void run(const std::string& operation, std::size_t bytes) {
    const auto ranks = static_cast<std::size_t>(ranks_);
    count_ = bytes / sizeof(float);
    block_ = std::max<std::size_t>(1, count_ / ranks);
    input_.assign(std::max(count_, block_ * ranks), 0);
    output_.assign(input_.size(), 1);
    const Contest contest = contest_of(operation);
    const int rounds = bytes <= (1U << 20U) ? 20 : 5;
    int burst = bytes <= (64U << 10U) ? 100 : 20;
    if (bytes > (1U << 20U)) burst = bytes > (25U << 20U) ? 1 : 4;
    std::vector<std::vector<double>> seconds(contest.contenders.size());
    for (int round = 0, turn = 0; round <= rounds; ++round) {
      for (std::size_t who = 0; who < seconds.size(); ++who) {
        for (int call = 0; call < burst; ++call) {
          const double taken = time_one(contest, contest.contenders[who], ++turn);
          if (round > 0) seconds[who].push_back(taken);  // The first round warms up.
        }
      }
    }
    for (std::size_t who = 0; who < seconds.size(); ++who) {
      std::vector<double>& times = seconds[who];
      world_.all_reduce(std::span(times), Op::max);
      std::ranges::sort(times);
      if (me_ == 0) {
        std::cout << operation << ',' << bytes << ',' << ranks_ << ','
                  << contest.contenders[who].name << ',' << times[times.size() / 2] << '\n'
                  << std::flush;
      }
    }
  }

 private:
  /// Ranks start at one instant of the host's clock, so that no library's barrier gives anybody a
  /// head start; each rank's time runs from that instant.
  double time_one(const Contest& contest, const Contender& contender, int turn) {
    for (std::size_t i = 0; i < contest.input_count; ++i) input_[i] = value_of(me_, i, turn);
    const Clock::time_point start = common_instant();
    contender.call();
    const std::chrono::duration<double> taken = Clock::now() - start;
    world_.barrier();  // So that verifying takes no core from a rank that is still in the call.
    if (!contender.verify(turn)) throw std::logic_error(contender.name + " gave a wrong result");
    return taken.count();
  }

  Clock::time_point common_instant() {
    const bool crowded = ranks_ > ::sysconf(_SC_NPROCESSORS_ONLN);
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
  [[nodiscard]] auto holds_blocks(std::size_t offset) {
    return [this, offset](int turn) {
      bool right = true;
      for (int from = 0; from < ranks_; ++from) {
        const Floats block =
            Floats(output_).subspan(static_cast<std::size_t>(from) * block_, block_);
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

  static Contest between(std::size_t input_count, const std::function<bool(int)>& verify,
                         std::function<void()> ours, std::function<void()> theirs) {
    return {input_count, {{"instep", std::move(ours), verify}, {"mpi", std::move(theirs), verify}}};
  }

  Contest contest_of(const std::string& operation) {
    const Floats data = Floats(input_).first(count_);
    const Floats blocks = Floats(input_).first(block_ * static_cast<std::size_t>(ranks_));
    const Floats out = Floats(output_).first(blocks.size());
    const auto count = static_cast<int>(count_);
    const auto block = static_cast<int>(block_);
    const std::size_t own = static_cast<std::size_t>(me_) * block_;
    if (operation == "all_reduce") {
      Contest contest = between(
          count_, holds(data, sum_from(0)), [=, this] { world_.all_reduce(data, Op::sum); },
          [=] {
            MPI_Allreduce(MPI_IN_PLACE, data.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
          });
      contest.contenders.push_back(
          {"x += y",
           [data, y = output_.data()] {
             for (std::size_t i = 0; i < data.size(); ++i) data[i] += y[i];
           },
           holds(data, [me = me_](std::size_t i, int turn) { return value_of(me, i, turn) + 1; })});
      return contest;
    }
    if (operation == "broadcast") {
      Contest contest = between(
          count_, holds(data, [](std::size_t i, int turn) { return value_of(0, i, turn); }),
          [=, this] { world_.broadcast(data, 0); },
          [=] { MPI_Bcast(data.data(), count, MPI_FLOAT, 0, MPI_COMM_WORLD); });
      const Floats copy = Floats(output_).first(count_);
      contest.contenders.push_back(
          {"memcpy", [=] { std::memcpy(copy.data(), data.data(), data.size_bytes()); },
           holds(copy, [me = me_](std::size_t i, int turn) { return value_of(me, i, turn); })});
      return contest;
    }
    if (operation == "all_gather") {
      return between(
          block_, holds_blocks(0), [=, this] { world_.all_gather(blocks.first(block_), out); },
          [=] {
            MPI_Allgather(blocks.data(), block, MPI_FLOAT, out.data(), block, MPI_FLOAT,
                          MPI_COMM_WORLD);
          });
    }
    if (operation == "reduce_scatter") {
      return between(
          blocks.size(), holds(out.first(block_), sum_from(own)),
          [=, this] { world_.reduce_scatter(blocks, out.first(block_), Op::sum); },
          [=] {
            MPI_Reduce_scatter_block(blocks.data(), out.data(), block, MPI_FLOAT, MPI_SUM,
                                     MPI_COMM_WORLD);
          });
    }
    if (operation == "all_to_all") {
      return between(
          blocks.size(), holds_blocks(own), [=, this] { world_.all_to_all(blocks, out); },
          [=] {
            MPI_Alltoall(blocks.data(), block, MPI_FLOAT, out.data(), block, MPI_FLOAT,
                         MPI_COMM_WORLD);
          });
    }
    if (operation == "ping_pong") return ping_pong(data, Floats(output_).first(count_));
    return between(
        0, [](int) { return true; },  // A barrier has no result.
        [this] { world_.barrier(); }, [] { MPI_Barrier(MPI_COMM_WORLD); });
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
        count_,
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
  std::size_t count_ = 0;
  std::size_t block_ = 0;
  std::vector<float> input_;
  std::vector<float> output_;
};

}  // namespace

int main(int count, char** arguments) try {
  MPI_Init(&count, &arguments);
  Bench bench(instep::Group::from_environment());
  for (const std::string operation : {"barrier", "all_reduce", "broadcast", "all_gather",
                                      "reduce_scatter", "all_to_all", "ping_pong"}) {
    if (count > 1 && operation != arguments[1]) continue;
    if (operation == "barrier" || count > 2) {
      bench.run(operation, count > 2 ? std::stoul(arguments[2]) : 0);
      continue;
    }
    for (const std::size_t bytes : sizes) bench.run(operation, bytes);
  }
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
