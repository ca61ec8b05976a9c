// The prefix LM: the tokens of a random prefix all see each other, and the rest is predicted.

#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

class Prefix : public TextTask {
 public:
  using TextTask::TextTask;

  int64_t window() const override { return example_length() + 1; }
  Example from_text(const Ids& text, Random random) const override {
    return shifted(text, 1 + random.below(std::ssize(text) - 1));
  }

 private:
  int64_t stride() const override { return example_length(); }
  bool has_short_windows() const override { return false; }
};

}  // namespace

TaskKind prefix_task() {
  return {.name = "prefix", .make = construct<Prefix>, .families = {Family::kPrefix}};
}

}  // namespace tapeformer
