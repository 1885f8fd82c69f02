// A value in shared memory that others read without ever holding up its writer.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <thread>

namespace instep::detail {

/// A sequence lock. Zeroed memory is an empty box.
template <std::size_t Capacity>
class SharedBox {
 public:
  static constexpr std::size_t capacity = Capacity;

  /// Does nothing if `bytes` do not fit. Writers that race may leave a mix of their words.
  void write(std::string_view bytes) {
    if (bytes.size() > Capacity) return;
    // An odd version means "being written". Relaxed, as the releases below order it.
    const std::uint64_t version = version_.load(std::memory_order_relaxed) | 1U;
    version_.store(version, std::memory_order_relaxed);
    // Release on every word: a reader that sees one also sees the odd version.
    size_.store(bytes.size(), std::memory_order_release);
    const std::size_t whole_words = bytes.size() / word_bytes;
#pragma GCC unroll 16  // Every call writes a box of about that many words.
    for (std::size_t index = 0; index < whole_words; ++index) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data() + (index * word_bytes), word_bytes);
      words_[index].store(word, std::memory_order_release);
    }
    if (bytes.size() % word_bytes != 0) {
      std::uint64_t word = 0;
      bytes.copy(reinterpret_cast<char*>(&word), word_bytes, whole_words * word_bytes);
      words_[whole_words].store(word, std::memory_order_release);
    }
    version_.store(version + 1, std::memory_order_release);  // Publishes the words.
  }

  /// Empty if the writer was stopped or killed halfway.
  [[nodiscard]] std::string read() const {
    constexpr int attempts = 200;
    for (int attempt = 0; attempt < attempts; ++attempt) {
      // Acquire throughout keeps the two reads of the version on either side of the words.
      const std::uint64_t version = version_.load(std::memory_order_acquire);
      std::string bytes(std::min(size_.load(std::memory_order_acquire), Capacity), '\0');
      for (std::size_t first = 0; first < bytes.size(); first += word_bytes) {
        const std::uint64_t word = words_[first / word_bytes].load(std::memory_order_acquire);
        std::memcpy(bytes.data() + first, &word, std::min(word_bytes, bytes.size() - first));
      }
      if (version % 2 == 0 && version == version_.load(std::memory_order_acquire)) return bytes;
      std::this_thread::yield();
    }
    return {};
  }

 private:
  static constexpr std::size_t word_bytes = sizeof(std::uint64_t);
  static_assert(Capacity % word_bytes == 0);

  std::atomic<std::uint64_t> version_;
  std::atomic<std::size_t> size_;
  std::array<std::atomic<std::uint64_t>, Capacity / word_bytes> words_;
};

}  // namespace instep::detail
