#include "train/tasks/rewards.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/kinds.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

std::string_view without_outer_spaces(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpaces)));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

const Field& right_answer(const Task& task, const RowFields& row) {
  const std::optional<std::string>& named = task.setup().config.data.pair_field;
  const Names names =
      named ? Names{*named} : Names{"answer",     "ground_truth", "solution", "target",
                                    "completion", "response",     "output"};
  // The file's columns decide, so that an empty cell does not fall back on another column.
  const Roles& roles = task.setup().config.data.roles;
  const auto column_in = [&](const auto& columns) -> std::optional<std::string> {
    for (const std::string& name : names) {
      for (const auto& column : columns) {
        if (same_name(column.first, name)) return column.first;
      }
    }
    return std::nullopt;
  };
  const std::optional<std::string> trained = column_in(roles);
  const auto found = std::ranges::find_if(row, [&](const auto& field) {
    return same_name(field.first, trained ? *trained : column_in(row).value_or(names[0]));
  });
  if (found == row.end()) {
    refuse(
        "objective.reward: {} needs the right answer, and this row has no {}. Add it, or name its "
        "column in data.pair_field",
        task.key<std::string>("reward"), list_of_names({trained.value_or(names[0])}));
  }
  if (found->second.is_json && !found->second.number)
    refuse("{} must be a text or a number", list_of_names({found->first}));
  return found->second;
}

// As in -3, 0.5, 1,000 or 2e6. The hyphen of 3-4 is no sign.
std::vector<double> numbers_in_answer(std::string_view text) {
  static const Splitter numbers(
      R"((?:(?<![\p{L}0-9)])(?:-|−)\$?)?(?:[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?|(?<![\p{L}.])\.[0-9]+)(?:[eE][-+]?[0-9]+)?)",
      Splitter::kDropGaps);
  std::vector<double> found;
  numbers.split(text, [&](std::string_view match) {
    const size_t first = match.find_first_of("0123456789.");
    std::string digits = "0" + std::string(match.substr(first));
    std::erase(digits, ',');
    found.push_back((first > 0 ? -1 : 1) * number_in_text(digits).value_or(NAN));
  });
  return found;
}

// A worked solution may end in its result after "####", as GSM8K's do.
double right_number(const Task& task, const RowFields& row) {
  const Field& field = right_answer(task, row);
  if (field.number) return *field.number;
  const size_t mark = field.text.rfind("####");
  const std::string result = field.text.substr(mark == std::string::npos ? 0 : mark);
  const std::vector<double> numbers = numbers_in_answer(result);
  if (numbers.size() != 1 || std::isnan(numbers[0])) {
    refuse(
        "objective.reward: number needs one number as the right answer, such as 1250.5, or one "
        "after ####. This is {}",
        list_of_names({result}));
  }
  return numbers[0];
}

bool is_exact(const Task& task, const Answer& answer) {
  return without_outer_spaces(answer.text) ==
         without_outer_spaces(right_answer(task, *answer.example.fields).text);
}

bool has_right_number(const Task& task, const Answer& answer) {
  const double wanted = right_number(task, *answer.example.fields);
  const std::vector<double> given = numbers_in_answer(answer.text);
  return !given.empty() && std::abs(given.back() - wanted) <= 1e-12 * std::abs(wanted);
}

Splitter pattern_of(const Task& task) {
  const auto& pattern = task.key<std::string>("pattern");
  task.require("pattern", !pattern.empty(),
               "must be set to a regular expression, for objective.reward: pattern");
  try {
    const Splitter as_typed(pattern);
    // A splitter passes over an empty match, so the answer's first character stands for any match.
    return Splitter(fmt::format(R"(\A(?=(?s:.*?)(?:{}))(?s:.))", pattern), Splitter::kDropGaps);
  } catch (const InputError& error) {
    task.require("pattern", false, fmt::format("is not a regular expression: {}", error.what()));
    throw;
  }
}

std::vector<float> score_by_pattern(const Task& task, Step& /*step*/,
                                    std::span<const Answer> answers) {
  const Splitter pattern = pattern_of(task);
  std::vector<float> scores(answers.size());
  for (size_t i = 0; i < answers.size(); ++i)
    pattern.split(without_outer_spaces(answers[i].text), [&](std::string_view) { scores[i] = 1; });
  return scores;
}

// 1 for an answer that passes the test, and otherwise 0.
decltype(Reward::score) one_if(bool (*test)(const Task&, const Answer&)) {
  return [test](const Task& task, Step& /*step*/, std::span<const Answer> answers) {
    std::vector<float> scores;
    for (const Answer& answer : answers) {
      check(answer.example.fields != nullptr, "a reward needs prompts that Task::question made");
      scores.push_back(test(task, answer) ? 1 : 0);
    }
    return scores;
  };
}

constexpr const char* kBuiltInReward = "built in";

// It is never destroyed, as it may hold objects of Python's.
struct RewardRegistry {
  std::mutex mutex;
  std::map<std::string, Reward> all = {
      {"exact", {one_if(is_exact), right_answer, kBuiltInReward}},
      {"number", {one_if(has_right_number), right_number, kBuiltInReward}},
      {"pattern", {score_by_pattern, {}, kBuiltInReward}}};
};

RewardRegistry& reward_registry() {
  static auto* const registry = new RewardRegistry;
  return *registry;
}

}  // namespace

void register_reward(const std::string& name, Reward reward) {
  check(!name.empty() && reward.score, "a reward needs a name, and a function that scores answers");
  if (find_reward(name).value_or(Reward()).version == kBuiltInReward)
    refuse("the reward '{}' is built in. Give yours another name", name);
  const std::lock_guard lock(reward_registry().mutex);
  std::swap(reward_registry().all[name], reward);  // the old one goes once the lock is released
}

std::optional<Reward> find_reward(const std::string& name) {
  const std::lock_guard lock(reward_registry().mutex);
  const auto found = reward_registry().all.find(name);
  return found != reward_registry().all.end() ? std::optional(found->second) : std::nullopt;
}

Reward reward_of(const Task& task) {
  const auto& name = task.key<std::string>("reward");
  const std::optional<Reward> reward = find_reward(name);
  task.require(
      "reward", reward.has_value(),
      fmt::format("{}. Choose exact, number or pattern, or give a function in Python, as in "
                  "tapeformer.train(..., reward=f)",
                  name.empty() ? "is not set"
                               : fmt::format("is '{}', which is not registered in this program",
                                             printable(name))));
  if (name == "pattern") pattern_of(task);  // so that a faulty one is refused before any work
  return reward.value();
}

std::vector<float> score_answers(const Task& task, Step& step, std::span<const Answer> answers) {
  const auto& name = task.key<std::string>("reward");
  std::vector<float> scores = reward_of(task).score(task, step, answers);
  if (scores.size() != answers.size()) {
    refuse("the reward '{}' gave {} for {}. It must give one for each", name,
           counted(std::ssize(scores), "number"), counted(std::ssize(answers), "answer"));
  }
  if (std::ranges::any_of(scores, [](float score) { return std::isinf(score); }))
    refuse("the reward '{}' gave a number that is infinite, or too large", name);
  return scores;
}

}  // namespace tapeformer
