// The tapeformer program with two more objectives: next_token written again, to start from, and
// direct preference optimization (DPO).
//
//   objectives train quickstart objective.kind=my_next_token data.path=book.txt
//   objectives train quickstart objective.kind=my_dpo init_from=runs/a data.path=choices.jsonl

#include <cmath>

#include "train/tapeformer.h"
#include "train/tasks/task.h"

using namespace tapeformer;

class MyNextToken : public Task {
 public:
  using Task::Task;

  // The last token of a window is only a target, and the first of the next window.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override {
    const auto shifted = [](const Ids& ids, Random /*random*/) {
      return Example{.tokens = {ids.begin(), ids.end() - 1},
                     .targets = {ids.begin() + 1, ids.end()}};
    };
    const int64_t context = example_length();
    return windows_of(split, need, {.length = context + 1, .stride = context, .example = shifted});
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    return token_loss(model, batch,
                      [options = loss_options()](const Var& logits, const Chunk& chunk) {
                        return cross_entropy(logits, chunk.targets, options);
                      });
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    return score_tokens(model, batch);
  }
};

class Dpo : public Task {
 public:
  using Task::Task;

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    return rows_of(split, [this](const RowFields& row) {
      Example chosen = answer(row.at("prompt"), row.at("chosen"));
      chosen.others = {answer(row.at("prompt"), row.at("rejected"))};
      return chosen;
    });
  }

  double divisor(std::span<const Example> rows) const override {
    return static_cast<double>(rows.size());
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    const auto reward = [&](const Batch& answers) {  // [rows]
      return sum(log_probs(model, answers) - log_probs(batch.initial(), answers), -1);
    };
    const Var chosen = reward(batch), rejected = reward(batch.other(0));
    const Var margin = (chosen - rejected) * static_cast<float>(key<double>("beta"));
    return {-log_sigmoid(margin), {{"margin", mean_of(margin)}}};
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    return score_own_loss(model, batch);
  }

  std::optional<double> baseline_loss(const Dataset& /*training*/, const Dataset& /*validation*/,
                                      const Score& /*score*/) const override {
    return std::log(2.0);
  }
};

int main(int argc, char** argv) {
  register_task({.name = "my_next_token", .base = "next_token", .make = construct<MyNextToken>});
  register_task({.name = "my_dpo",
                 .base = "pairs",
                 .keys = {{"beta", 0.1}},
                 .columns = {"prompt", "chosen", "rejected"},
                 .make = construct<Dpo>});
  return run_program(argc, argv);
}
