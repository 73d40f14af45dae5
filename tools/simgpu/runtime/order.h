// Find accesses to memory that nothing orders between two streams, by vector clocks (Mattern,
// 1989).
//
// Invariant: a race is found from the calls alone, whether or not it would have shown this time.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "sim.h"

namespace sim {

// For each stream, how many of its kernels are known to have ended.
class Ended {
 public:
  long of(size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }

  void add_kernel(size_t stream) {
    counts_.resize(std::max(counts_.size(), stream + 1));
    counts_[stream]++;
  }

  void merge(const Ended& other) {
    counts_.resize(std::max(counts_.size(), other.counts_.size()));
    for (size_t i = 0; i < counts_.size(); i++) counts_[i] = std::max(counts_[i], other.of(i));
  }

 private:
  std::vector<long> counts_;
};

// The last write to each byte, and each stream's last read since.
class Accesses {
 public:
  // Returns what the access races with, or nothing. `name` outlives this.
  std::string add(const SimAccess& access, const char* name, size_t stream, const Ended& ended) {
    const Use use{name, stream, ended.of(stream), access.writes};
    const auto first = split_at(access.start), last = split_at(access.end);
    std::string found;
    for (auto stretch = first; stretch != last; ++stretch) {
      for (const Use& earlier : stretch->second) {
        if ((use.writes || earlier.writes) && earlier.count > ended.of(earlier.stream)) {
          found = use.words() + " races with " + earlier.words();
        }
      }
      std::erase_if(stretch->second, [&](const Use& earlier) {
        return use.writes || (!earlier.writes && earlier.stream == stream);
      });
      stretch->second.push_back(use);
    }
    if (use.writes && first != last) stretches_.erase(std::next(first), last);
    return found;
  }

 private:
  struct Use {
    const char* name;
    size_t stream;
    long count;
    bool writes;

    std::string words() const {
      return (writes ? "a write by " : "a read by ") + std::string(name) + " on stream " +
             std::to_string(stream);
    }
  };
  // Each reaches from its address to the next one's.
  using Stretches = std::map<const char*, std::vector<Use>>;

  Stretches::iterator split_at(const char* address) {
    const auto after = stretches_.upper_bound(address);
    if (after == stretches_.begin()) return stretches_.try_emplace(after, address);
    return stretches_.try_emplace(after, address, std::prev(after)->second);
  }

  Stretches stretches_;
};

}  // namespace sim
