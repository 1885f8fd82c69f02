// How long anything waits in the judgement of a death or a failure.
//
// The rule: a living rank is awaited for as long as the user's timeout allows, and a rank is lost
// only on evidence, such as a process that ended or a connection that broke. No time here makes a
// rank dead. Each says only how long a verdict that is already certain waits for a better cause,
// or how long a rank that is ending waits for others.
#pragma once

#include <chrono>
#include <thread>

namespace instep::detail::patience {

using std::chrono::milliseconds;

/// Between word of a rank's going and counting it gone. What it has sent may still lie unread on
/// its own connection, and another way was faster.
inline constexpr milliseconds for_last_frames{50};

/// For word that living ranks send at once: an answer to an inquiry, a notice of a call, or why a
/// rank gave up while a group forms. It covers a few relays on a busy host.
inline constexpr milliseconds for_word{300};

/// For a call that a dead rank may have finished its part of. Nobody knows how far it had come, and
/// such a call ends soon. It is short enough for a death to be named within a second.
inline constexpr milliseconds after_a_death{500};

/// For late ranks to add their calls to the message of a mismatch. They may be computing.
inline constexpr milliseconds for_descriptions{1000};

/// Between an error of Gloo or NCCL and reporting it as it is. They fail when a peer dies or gives
/// up, which is the better cause, and word of that may take all of the times above.
inline constexpr milliseconds for_a_cause{2000};

/// For peers to take a leaving rank's last frames and notices. Only a stopped peer takes so long.
inline constexpr milliseconds at_leaving{2000};

/// For a thread or a peer that was told to stop, and has at most one piece of work left. After that
/// it is left behind, with memory that nobody else uses.
inline constexpr milliseconds for_a_stop{250};

/// For a callback that sleeps, before a waiting thread runs the next call itself. The callback may
/// be waiting for that very thread.
inline constexpr milliseconds for_a_callback{1000};

/// For ranks that a launcher placed on several hosts to meet on this one, in a program that has no
/// network. Pretend hosts do; real ones never will.
inline constexpr milliseconds without_a_network{5000};

/// Asks `has_come` until it says yes or `most` is over, and returns its last answer.
bool await(std::chrono::steady_clock::duration most, const auto& has_come,
           milliseconds pause = milliseconds(1)) {
  const auto start = std::chrono::steady_clock::now();
  while (!has_come()) {
    if (std::chrono::steady_clock::now() - start >= most) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace instep::detail::patience
