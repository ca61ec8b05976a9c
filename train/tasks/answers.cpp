// Generating in the middle of a step: Task::sample.

#include <algorithm>
#include <map>

#include "core/check.h"
#include "train/data/example_source.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

// What comes before an example's last run of targets, or all of it if it has none.
Prompt prompt_in(const Example& example) {
  const Ids& targets = example.targets;
  const auto last =
      std::find_if(targets.rbegin(), targets.rend(), [](int32_t id) { return id != kNoTarget; });
  if (last == targets.rend()) return {example.tokens, example.source};
  const int64_t unscored = targets.rend() - std::find(last, targets.rend(), kNoTarget);
  return {{example.tokens.begin(), example.tokens.begin() + unscored + 1}, example.source};
}

// One for each prompt. Those of equal prompts differ.
std::vector<Random> randoms_for(std::span<const Prompt> prompts, const Random& of_step) {
  std::map<Ids, uint64_t> seen;
  std::vector<Random> randoms;
  for (const Prompt& prompt : prompts) {
    const Ids all = joined({prompt.source, prompt.tokens});
    Random random = of_step.fork("answers").fork(seen[all]++);
    for (const int32_t id : all) random = random.fork(id);
    randoms.push_back(random);
  }
  return randoms;
}

void check_answer_options(const AnswerOptions& options) {
  constexpr int64_t kMostAnswers = 1 << 16;
  const auto& [temperature, top_k, top_p] = options.sampling;
  if (options.count < 1 || options.count > kMostAnswers || options.max_tokens < 1)
    refuse("to sample, ask for 1 to {} answers, of 1 token or more", kMostAnswers);
  if (!(temperature >= 0) || top_k < 0 || !(top_p > 0 && top_p <= 1))
    refuse("to sample, temperature and top_k must be 0 or more, and top_p above 0 and at most 1");
}

}  // namespace

// Each rank fills in its own items, and the sum over the ranks has them all.
std::vector<float> Step::share(int64_t count, int64_t each, const Work& work) const {
  const int64_t first = count * rank / ranks, end = count * (rank + 1) / ranks;
  std::vector<float> all(count * each);
  const std::vector<float> own = first < end ? work(first, end) : std::vector<float>();
  check(std::ssize(own) == (end - first) * each, "Step::share needs {} numbers for each item",
        each);
  std::ranges::copy(own, all.begin() + first * each);
  if (ranks > 1) sum_over_ranks(all);
  return all;
}

std::vector<Answer> Task::sample(const Transformer& model, const Step& step,
                                 std::span<const Example> prompts,
                                 const AnswerOptions& options) const {
  check_answer_options(options);
  if (!model_config().predicts_tokens() || !model_config().reads_text() ||
      model_config().family == Family::kEncoder || model_config().span_positions)
    refuse("objective.kind: {} has a model that cannot sample answers", setup_->kind->name);
  const int64_t count = options.count, most = std::min(options.max_tokens, model.config().context);
  std::vector<Prompt> asked;
  for (const Example& example : prompts) {
    if (const std::string fault = fault_of(example, model.config(), tokenizer().size());
        !fault.empty())
      refuse("a prompt to sample from is wrong: {}", fault);
    asked.insert(asked.end(), count, prompt_in(example));
  }
  std::vector<Random> randoms = randoms_for(asked, step.random);
  const Ids ends = prompting().end_tokens();
  const auto is_end = [&](int32_t id) { return std::ranges::count(ends, id) > 0; };
  // `stop` leaves the end token in the answer, which has to learn it too.
  GenerationOptions how{.max_tokens = most,
                        .stop = [&](const Draft& draft) { return is_end(draft.answer.back()); },
                        .sampling = options.sampling};
  if (step.can_be_cut_short) how.on_token = [](const Draft&) { check_for_stop(); };
  // Each answer travels as `most` ids, with -1 after its end. An f32 holds any id exactly.
  const auto write = [&](int64_t first, int64_t end) {
    how.randoms = std::span(randoms).subspan(first * count, (end - first) * count);
    const std::span<const Prompt> own = std::span(asked).subspan(first * count, how.randoms.size());
    std::vector<float> ids;
    for (const Continuation& answer : generate(model, own, how)) {
      ids.insert(ids.end(), answer.ids.begin(), answer.ids.end());
      ids.insert(ids.end(), most - answer.ids.size(), -1);
    }
    return ids;
  };
  const std::vector<float> written = step.share(std::ssize(prompts), count * most, write);

  std::vector<Answer> answers(asked.size());
  for (int64_t i = 0; i < std::ssize(asked); ++i) {
    Answer& answer = answers[i];
    const auto first = written.begin() + i * most;
    answer.ids.assign(first, std::find(first, first + most, -1));
    answer.ended = is_end(answer.ids.back());
    Ids words = answer.ids;
    std::erase_if(words, [&](int32_t id) { return is_end(id) || tokenizer().is_special(id); });
    answer.text = valid_utf8(tokenizer().decode(words));
    const Example& prompt = prompts[i / count];
    answer.example = shifted(joined({asked[i].tokens, answer.ids}), std::ssize(asked[i].tokens));
    answer.example.source = prompt.source;
    answer.example.values = prompt.values;
    answer.example.row = prompt.row;
    answer.example.fields = prompt.fields;
  }
  return answers;
}

}  // namespace tapeformer
