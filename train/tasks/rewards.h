#pragma once

// Rewards: functions that score a model's answers. An objective with a text key `reward`, such as
// grpo, lets a config choose one by name.

#include "train/tasks/task.h"

namespace tapeformer {

struct Reward {
  // One number for each answer, or NaN where it does not apply. An answer's row is in
  // example.fields. It may add to step.metrics.
  std::function<std::vector<float>(const Task&, Step&, std::span<const Answer>)> score;
  // If set, it sees each row as the data is read, and throws an InputError if it cannot score it.
  std::function<void(const Task&, const RowFields&)> check_row;
  // Change it when the code changes. A run or a sweep then refuses to go on with the other version.
  std::string version;
};

// Lets objective.reward choose it. Registering a name again replaces it, unless it is built in:
// "exact", "number" or "pattern".
void register_reward(const std::string& name, Reward reward);
std::optional<Reward> find_reward(const std::string& name);

// That of objective.reward. Throws an InputError if there is none.
Reward reward_of(const Task& task);
// Its scores. Throws an InputError unless there is one for each answer, and none is infinite.
std::vector<float> score_answers(const Task& task, Step& step, std::span<const Answer> answers);

}  // namespace tapeformer
