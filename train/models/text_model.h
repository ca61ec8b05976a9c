#pragma once

#include "train/models/stored_model.h"
#include "train/tasks/task.h"

namespace tapeformer {

// A trained model, used from text. Its task lays out each prompt as it laid out its examples, and
// refuses what it did not teach.
class TextModel {
 public:
  explicit TextModel(const StoredModel& stored);

  const Task& task() const { return *task_; }

  // Writes up to `tokens` that follow the prompt, in pieces of whole characters.
  void sample(const std::string& prompt, int64_t tokens, const SamplingOptions& options,
              Random random, const std::function<void(const std::string&)>& write) const;

  // For each [MASK]: the likeliest `count` tokens or, from a model of spans, the greedy span.
  std::vector<std::vector<Candidate>> fill(const std::string& prompt, int64_t count) const;

  // One line for each line. Notes those that had to be cropped.
  std::vector<std::string> translate(const std::vector<std::string>& lines, int64_t beams) const;

  // [lines, width]: the mean of each line's last hidden states; zeros for an empty line.
  Tensor embed(const std::vector<std::string>& lines) const;

 private:
  Ids encode_line(const std::vector<std::string>& lines, size_t index, int64_t room) const;

  Config config_;
  std::shared_ptr<const Task> task_;
  std::unique_ptr<Transformer> model_;
  DType precision_;
};

}  // namespace tapeformer
