// The phrases that all messages share.
#pragma once

#include <string>
#include <vector>

namespace instep::detail {

/// "rank 1", or "rank 1 (rank 3 of the job)" where the two differ.
std::string rank_name(int rank, int job_rank);
/// "rank 0, rank 1", cut short after a few.
std::string list_of(const std::vector<std::string>& names);
std::string rank_list(const std::vector<int>& ranks);
std::string quoted_group(const std::string& name);
std::string duration_text(double seconds);
/// Indented lines with aligned columns, each after a line break.
std::string table(const std::vector<std::vector<std::string>>& rows);
/// Completes a sentence about a rank whose port refuses calls.
std::string unreachable_at(const std::string& address);

}  // namespace instep::detail
