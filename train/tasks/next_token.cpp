// GPT's objective: each token predicts the next.

#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

class NextToken : public TextTask {
 public:
  using TextTask::TextTask;

  // The last token of a window is only a target, and the first of the next window.
  int64_t window() const override { return example_length() + 1; }
  Example from_text(const Ids& text, Random /*random*/) const override { return shifted(text, 1); }

 private:
  int64_t stride() const override { return example_length(); }
  bool has_short_windows() const override { return false; }
};

}  // namespace

TaskKind next_token_task() {
  return {.name = "next_token",
          .make = construct<NextToken>,
          .families = {Family::kDecoder},
          .shortest_context = 1};
}

}  // namespace tapeformer
