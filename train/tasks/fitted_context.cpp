#include "train/tasks/fitted_context.h"

#include <algorithm>
#include <bit>

#include "train/io/progress.h"
#include "train/tasks/row_task.h"

namespace tapeformer {

void fit_context(Config& config, const Corpus& corpus, const Tokenizer& tokenizer) {
  constexpr int64_t kLongestFitted = 1 << 14;
  Config roomy = config;
  roomy.model.context = 2 * kLongestFitted;
  const std::shared_ptr<const Task> task = make_task(roomy, tokenizer);
  int64_t longest = 0;
  for (const Split& split : {corpus.training, corpus.validation}) {
    std::unique_ptr<Dataset> data;
    try {
      const Silence as_the_run_says_it_all_again(true);
      data = task->dataset(split, Need::kAnyTarget);
    } catch (const InputError&) {
      data = task->dataset(split, Need::kAnyTarget);  // to fail after the notes that say why
    }
    for (int64_t i = 0; i < data->size(); ++i) {
      longest = std::max(longest, data->length(i));
      if (longest <= kLongestFitted) continue;
      RowSource::of(split)[data->at(i).row].reject(fmt::format(
          "this row has over {} tokens. Set model.context to the most that the model should read",
          with_commas(kLongestFitted)));
    }
  }
  const auto fitted = static_cast<int64_t>(std::bit_ceil<uint64_t>(longest + longest / 4));
  if (fitted <= config.model.context) return;
  config.model.context = std::min(fitted, kLongestFitted);
  note(fmt::format("model.context is {}, for rows of up to {}", with_commas(config.model.context),
                   counted(longest, "token")));
}

}  // namespace tapeformer
