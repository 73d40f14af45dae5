// Run a layer's rebuild program, a stage for each autograd node that asks. The caller holds the
// GIL.
//
// The program comes from `planning/rebuild.py`, once for each form that a layer's recipes take.
// Invariant, as in `tape/rebuilding.py`: a value loses its data only if its recipe is still there,
// and is overwritten only if it has one reader left. So no program can make a rebuild wrong.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include "replay.h"

namespace recomp {

using Numbers = std::vector<int>;
using Values = std::vector<std::shared_ptr<Value>>;
// Under `retain_graph` recipes stay, and rebuilt values are listed here for the caller to clear.
using Retained = std::vector<std::weak_ptr<Value>>;

struct Stage {
  Numbers request;
  // Each is a call, whether it overwrites its first input, and the values that it frees.
  std::vector<std::tuple<int, bool, Numbers>> replays;
};

struct Schedule {
  std::shared_ptr<const std::vector<Stage>> stages;
  size_t next = 0;
  // What the program's numbers stand for.
  std::vector<std::weak_ptr<Recipe>> recipes;
  std::vector<std::weak_ptr<Value>> values;
};

namespace detail {

// `form` has the number of calls; for each, its reads, what it makes, and whether it can overwrite;
// and then the requests. Each list is preceded by its length.
inline std::shared_ptr<const std::vector<Stage>> program_for(const Numbers& form) {
  constexpr size_t kMostPrograms = 512;
  static auto& known = *new std::unordered_map<Numbers, std::shared_ptr<const std::vector<Stage>>,
                                               c10::hash<Numbers>>;
  if (auto found = known.find(form); found != known.end()) return found->second;

  auto at = form.begin();
  auto next_list = [&] {
    py::tuple list(*at++);
    for (size_t i = 0; i < list.size(); ++i) list[i] = *at++;
    return list;
  };
  py::list calls, requests;
  for (int count = *at++; count > 0; --count) {
    const py::tuple reads = next_list(), makes = next_list();
    calls.append(py::make_tuple(reads, makes, *at++ != 0));
  }
  while (at != form.end()) requests.append(next_list());
  auto stages = std::make_shared<std::vector<Stage>>();
  size_t index = 0;
  for (py::handle replays : ask("rebuild_program", py::tuple(calls), py::tuple(requests))) {
    Stage stage{py::cast<Numbers>(requests[index++]), py::cast<decltype(Stage::replays)>(replays)};
    if (!stage.replays.empty()) stages->push_back(std::move(stage));
  }
  if (known.size() >= kMostPrograms) known.clear();
  return known[form] = stages;
}

inline std::shared_ptr<Schedule> schedule(const Layer& layer, const std::vector<Values>& requests) {
  ska::flat_hash_set<const Recipe*> found;
  std::vector<std::shared_ptr<Recipe>> recipes;
  std::vector<const Value*> wanted;
  for (const Values& request : requests) {
    for (const auto& value : request) wanted.push_back(value.get());
  }
  while (!wanted.empty()) {
    const Value& value = *wanted.back();
    wanted.pop_back();
    if (value.recipe && !value.data && value.layer.get() == &layer &&
        found.insert(value.recipe.get()).second) {
      recipes.push_back(value.recipe);
      for (const Input& input : value.recipe->inputs) {
        if (input.value) wanted.push_back(input.value.get());
      }
    }
  }
  std::sort(recipes.begin(), recipes.end(), [](auto& a, auto& b) { return a->order < b->order; });

  auto result = std::make_shared<Schedule>();
  ska::flat_hash_map<const Value*, int> numbers(4 * recipes.size());
  Numbers form{static_cast<int>(recipes.size())};
  size_t length_at = 0;
  auto begin_list = [&] {
    length_at = form.size();
    form.push_back(0);
  };
  auto add = [&](const std::shared_ptr<Value>& value) {
    const auto [entry, is_new] = numbers.emplace(value.get(), static_cast<int>(numbers.size()));
    if (is_new) result->values.push_back(value);
    form.push_back(entry->second);
    ++form[length_at];
  };
  for (const auto& recipe : recipes) {
    begin_list();
    for (const Input& input : recipe->inputs) {
      if (input.value) add(input.value);
    }
    begin_list();
    for (const auto& output : recipe->outputs) {
      if (const auto value = output.second.lock(); value && !value->data) add(value);
    }
    form.push_back(recipe->can_overwrite);
  }
  for (const Values& request : requests) {
    begin_list();
    std::for_each(request.begin(), request.end(), add);
  }
  result->recipes.assign(recipes.begin(), recipes.end());
  result->stages = program_for(form);
  return result;
}

// Backward runs nodes from the highest number down. What it may never ask for comes last.
inline std::vector<Values> requests(const std::shared_ptr<Value>& target, uint64_t node) {
  std::vector<Values> by_node{{target}};
  Values unlikely;
  uint64_t current = node;
  const auto& saves = target->layer->saves;
  for (auto reference = saves.rbegin(); reference != saves.rend(); ++reference) {
    const auto save = reference->lock();
    if (!save || !save->value) continue;
    if (save->node > node || save->value->pinned || save->value->parked ||
        save->value->has_original()) {
      unlikely.push_back(save->value);
      continue;
    }
    if (std::exchange(current, save->node) != save->node) by_node.emplace_back();
    by_node.back().push_back(save->value);
  }
  by_node.push_back(std::move(unlikely));
  return by_node;
}

inline void free_data(const std::shared_ptr<Value>& value) {
  if (value && value->recipe) value->data = Storage();
}

inline void rebuild_alone(const std::shared_ptr<Value>& target, Retained* retained);

inline void run_call(const std::shared_ptr<Recipe>& recipe, bool overwrites, bool is_final,
                     Retained* retained) {
  c10::SmallVector<std::pair<size_t, std::shared_ptr<Value>>, 3> outputs;
  for (const auto& [index, output] : recipe->outputs) {
    if (auto value = output.lock(); value && !value->data) outputs.emplace_back(index, value);
  }
  if (outputs.empty()) return;  // Autograd has let go of all that needed it.
  // Rebuilding one input can free another, so each pass starts again.
  for (size_t i = 0; i < recipe->inputs.size(); ++i) {
    const auto& value = recipe->inputs[i].value;
    if (value && !value->data && value->recipe) {
      rebuild_alone(value, retained);
      i = -1;
    }
  }
  if (overwrites) {
    // While the original lives, more readers may come.
    const Value& first = *recipe->inputs[0].value;
    overwrites = is_final && first.readers == 1 && !first.is_saved && !first.is_shared &&
                 !first.has_original();
  }
  const Layer& layer = *outputs[0].second->layer;
  const auto results = replay(*recipe, layer, overwrites);
  for (const auto& [index, value] : outputs) {
    if (index >= results.size() || !results[index])
      raise("replay_differs", layer.name, recipe->name());
    value->data = results[index];
    if (is_final) {
      value->release_recipe();
    } else if (retained) {
      retained->push_back(value);
    }
  }
}

// In a final stage each value lets go of its recipe, and that frees the recipe's inputs.
inline void run_stage(const Schedule& schedule, const Stage& stage, bool is_final,
                      Retained* retained) {
  for (const auto& [call, overwrites, frees] : stage.replays) {
    if (const auto recipe = schedule.recipes[call].lock())
      run_call(recipe, overwrites, is_final, retained);
    if (is_final) continue;
    for (int number : frees) free_data(schedule.values[number].lock());
  }
}

// Rebuilds one value and nothing else of its layer, as the input of a sqrt layer is.
inline void rebuild_alone(const std::shared_ptr<Value>& target, Retained* retained) {
  target->layer->schedule.reset();
  const auto alone = schedule(*target->layer, {{target}});
  for (const Stage& stage : *alone->stages) run_stage(*alone, stage, false, retained);
  if (!retained) target->release_recipe();
}

}  // namespace detail

// Gives `target`, and the other dropped values that `node` saved, their data.
inline void rebuild(const std::shared_ptr<Value>& target, uint64_t node, Retained* retained) {
  Layer& layer = *target->layer;
  std::shared_ptr<Schedule> schedule = layer.schedule;
  auto is_due = [&] {
    if (!schedule || schedule->next >= schedule->stages->size()) return false;
    const Numbers& request = (*schedule->stages)[schedule->next].request;
    return std::any_of(request.begin(), request.end(),
                       [&](int number) { return schedule->values[number].lock() == target; });
  };
  if (!is_due())
    layer.schedule = schedule = detail::schedule(layer, detail::requests(target, node));
  if (is_due())
    detail::run_stage(*schedule, (*schedule->stages)[schedule->next++], !retained, retained);
}

inline void clear_retained(Retained& retained) {
  for (const auto& reference : std::exchange(retained, {})) {
    if (const auto value = reference.lock()) {
      value->layer->schedule.reset();
      detail::free_data(value);
    }
  }
}

}  // namespace recomp
