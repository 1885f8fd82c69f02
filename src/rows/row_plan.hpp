// Where each rank's rows lie in the gathered whole, and moving them there and back.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "coordination/agree.hpp"
#include "os/huge_pages.hpp"

namespace instep::detail {

/// Making and using one is collective. A lack of memory on one rank reaches all.
class RowPlan {
 public:
  struct Request {
    std::size_t rows;
    std::optional<std::span<const std::int64_t>> ids;
    std::optional<int> root;  ///< Without one, every rank receives.
    std::optional<std::size_t> expect;
  };

  /// `checks` and `terms` are the caller's own, as for agree(). If `expect` is not met, every rank
  /// throws std::invalid_argument.
  RowPlan(Group group, const Request& request, CallOptions options, const Outcome& checks = {},
          std::string_view terms = {});

  /// A rank's rows are these runs of a batch, each from `first` up to `second`.
  using Runs = std::vector<std::pair<std::size_t, std::size_t>>;

  /// Local, for a batch whose `ids` and deal all ranks know. A repeated id keeps its first row in
  /// the batch, whichever rank has that. Only the root needs `ids`, unless there is an `expect`.
  RowPlan(Group group, std::span<const std::int64_t> ids, std::span<const Runs> deal, int root,
          std::optional<std::size_t> expect, CallOptions options);

  /// All ranks' rows, repeats included.
  [[nodiscard]] std::size_t total() const { return shares_.back().first + shares_.back().count; }
  /// The rows of the whole; 0 on a rank that does not receive it.
  [[nodiscard]] std::size_t count() const { return count_; }

  /// These three are local, for rows that travel by other means. counts() is by rank.
  [[nodiscard]] std::vector<std::size_t> counts() const;
  [[nodiscard]] bool is_by_id() const { return by_id_; }
  /// On a rank that receives by id: for each row of the whole, its number among all in rank order.
  void sources(std::span<std::int64_t> numbers) const;

  /// A row has `width` elements. The memory used on the way does not grow with the rows.
  void gather(ConstBuffer own, Buffer whole, std::size_t width);
  /// The transpose of gather: each row gets the sum of the receivers' rows at its place, and a
  /// dropped one gets zeros.
  void pass_back(ConstBuffer whole, Buffer own, std::size_t width);

 private:
  struct Slice {
    std::size_t first;
    std::size_t count;
  };
  struct Chunk;

  [[nodiscard]] bool receives() const { return !root_ || *root_ == group_.rank(); }
  [[nodiscard]] const Slice& own_share() const;
  void learn_shares(const std::vector<Sizes>& offers);
  std::string order_by(std::span<const std::int64_t> ids, std::optional<std::size_t> expect);
  void check_sizes(ConstBuffer own, ConstBuffer whole, std::size_t width) const;
  template <class Byte>
  [[nodiscard]] std::vector<BasicBuffer<Byte>> by_rank(BasicBuffer<Byte> all,
                                                       std::size_t width) const;
  void join(ConstBuffer own, const std::vector<Buffer>& blocks);
  void split(const std::vector<ConstBuffer>& blocks, Buffer own);
  template <class Step>
  void in_chunks(DType dtype, std::size_t width, Step step);

  Group group_;
  std::optional<int> root_;
  CallOptions options_;
  std::vector<Slice> shares_;  ///< Each rank's rows among all, in rank order.
  bool by_id_ = false;
  std::size_t count_ = 0;
  os::Scratch<std::int64_t> places_;  ///< Of all rows in rank order; only on receivers, by id.
};

}  // namespace instep::detail
