#include "diagnosis/words.hpp"

#include <algorithm>
#include <cmath>

namespace instep::detail {

std::string rank_name(int rank, int job_rank) {
  const std::string name = "rank " + std::to_string(rank);
  return rank == job_rank ? name : name + " (rank " + std::to_string(job_rank) + " of the job)";
}

std::string list_of(const std::vector<std::string>& names) {
  constexpr std::size_t most = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) {
    text += (i == 0 ? "" : ", ") + names[i];
  }
  if (names.size() > most) text += " and " + std::to_string(names.size() - most) + " more";
  return text;
}

std::string rank_list(const std::vector<int>& ranks) {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(rank_name(rank, rank));
  return list_of(names);
}

std::string quoted_group(const std::string& name) { return "group \"" + name + "\""; }

std::string duration_text(double seconds) {
  const bool in_minutes = seconds >= 120;
  const long tenths = std::lround((in_minutes ? seconds / 60 : seconds) * 10);
  const std::string fraction = tenths % 10 == 0 ? "" : "." + std::to_string(tenths % 10);
  return std::to_string(tenths / 10) + fraction + (in_minutes ? " min" : " s");
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += "\n  ";
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += row[i] + std::string(widths[i] + 3 - row[i].size(), ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

std::string unreachable_at(const std::string& address) {
  return "has ended, or its address " + address +
         " cannot be reached from here (see INSTEP_ADDRESS, and any firewall)";
}

}  // namespace instep::detail
