// A layer program, as `planning/program.py` has it, and one call's way through it.
#pragma once

#include <cstdlib>
#include <vector>

#include "operators.h"

namespace recomp {

// A cast that is lent is kept, and later casts that repeat it may share its memory.
enum class Placement { kKeep, kRecompute, kPack, kLend };

struct Action {
  Placement placement = Placement::kKeep;
  // One bit for each tensor argument that will be overwritten later, and so must be copied.
  uint64_t copies = 0;

  Action() = default;
  explicit Action(std::pair<int, uint64_t> encoded)
      : placement(static_cast<Placement>(encoded.first)), copies(encoded.second) {}
};

struct Program {
  std::vector<int> path;
  std::vector<Action> actions;
  // For an operator that is not on the path.
  Action fallback;
  int clone = number_of("aten::clone.");

  Program(const std::vector<std::string>& identities,
          const std::vector<std::pair<int, uint64_t>>& encoded, std::pair<int, uint64_t> off_path)
      : actions(encoded.begin(), encoded.end()), fallback(off_path) {
    TORCH_CHECK(identities.size() == encoded.size(), "a program needs an action for each operator");
    for (const std::string& identity : identities) path.push_back(number_of(identity));
  }
};

class Cursor {
 public:
  explicit Cursor(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  // Off the program's path; and off it with operators that the program has never met.
  bool has_departed() const { return has_departed_ || position_ != program_->path.size(); }
  bool is_on_path() const { return !has_departed_ && !program_->path.empty(); }
  bool is_lost() const { return is_lost_; }

  Action advance(const Operator& op) {
    const std::vector<int>& path = program_->path;
    // Autograd may copy what an operator is about to overwrite. A trace has that copy first, but
    // here it comes inside the call.
    size_t at = next_copy_ = copies_end_ = position_;
    while (op.writes && at < path.size() && path[at] == program_->clone) ++at;
    if (at >= path.size() || path[at] != op.identity) return rejoin(op);
    copies_end_ = at;
    position_ = at + 1;
    return program_->actions[at];
  }

  Action next_copy() {
    return next_copy_ < copies_end_ ? program_->actions[next_copy_++] : program_->fallback;
  }

 private:
  // A place that follows the same operator as the last one run is preferred, then the nearest.
  Action rejoin(const Operator& op) {
    const std::vector<int>& path = program_->path;
    if (path.empty()) return program_->fallback;
    has_departed_ = true;
    auto before = [&](size_t at) { return path[(at + path.size() - 1) % path.size()]; };
    auto distance = [&](size_t at) {
      return std::pair(before(at) != before(position_),
                       std::max(at, position_) - std::min(at, position_));
    };
    std::optional<size_t> best;
    for (size_t at = 0; at < path.size(); ++at) {
      if (path[at] == op.identity && (!best || distance(at) < distance(*best))) best = at;
    }
    is_lost_ |= !best;
    if (!best) return program_->fallback;
    position_ = *best + 1;
    return program_->actions[*best];
  }

  std::shared_ptr<const Program> program_;
  size_t position_ = 0, next_copy_ = 0, copies_end_ = 0;
  bool has_departed_ = false, is_lost_ = false;
};

}  // namespace recomp
