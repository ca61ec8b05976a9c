#include "train/runs/saver.h"

#include <algorithm>
#include <cmath>

namespace tapeformer {

// By default a run saves when it evaluates. Where that is once in an epoch, or never, it also saves
// as often as a run of steps would.
bool Saver::is_due() const {
  if (is_saved()) return true;  // it was saved before its evaluation, and lacks the result
  const TrainConfig& train = run_.config.train;
  if (train.checkpoint_every) return run_.state.is_at_multiple_of(*train.checkpoint_every);
  const int64_t usual = TrainConfig().eval_every;
  const bool evaluates_seldom = train.eval_every == 0 || (train.epochs && train.eval_every > usual);
  return run_.state.is_at_multiple_of(train.eval_every) ||
         (evaluates_seldom && run_.state.is_at_multiple_of(usual));
}

bool Saver::save_last() {
  const std::vector<Tensor> moments = run_.trainer->optimizer().moments();
  const auto is_finite = [](const Tensor& flat) {
    return std::ranges::all_of(flat.floats(), [](float x) { return std::isfinite(x); });
  };
  if (!std::ranges::all_of(moments, is_finite) || !is_finite(run_.model->parameters().values()))
    return false;
  if (folder_ != nullptr) {
    save_checkpoint(folder_->last(), run_.header(), run_.model->parameters(), moments,
                    is_saved() ? "" : folder_->previous());
  }
  saved_step_ = run_.state.step;
  return true;
}

void Saver::keep_if_due() const {
  if (folder_ == nullptr || !run_.state.is_at_multiple_of(run_.config.train.keep_every)) return;
  const std::filesystem::path file = folder_->kept(run_.state.step);
  check_replaceable(file, CheckpointReader::recognises(file), "a checkpoint");
  save_checkpoint(file, run_.header(), run_.model->parameters());
}

bool Saver::beats_best(double score) const {
  return ranks_.any(folder_ != nullptr && score < run_.state.best_score.value_or(INFINITY));
}

void Saver::save_best(double score) {
  save_scored(score, &RunFolder::best);
  step_saved_as_best_ = run_.state.step;
  if (folder_ != nullptr) std::filesystem::remove(folder_->start_weights());
}

void Saver::save_start(double score) { save_scored(score, &RunFolder::start_weights); }

void Saver::keep_earlier_best() const {
  if (folder_ != nullptr && std::filesystem::exists(folder_->start_weights()))
    std::filesystem::rename(folder_->start_weights(), folder_->best());
}

void Saver::revise_best() const {
  if (folder_ == nullptr) return;
  const CheckpointHeader header = CheckpointReader(folder_->best()).header();
  save_checkpoint(folder_->best(), header, run_.model->parameters());
}

bool Saver::has_best() const {
  return ranks_.any(folder_ != nullptr && run_.state.best_score &&
                    std::filesystem::exists(folder_->best()));
}

void Saver::save_scored(double score, File file) {
  run_.state.best_score = score;
  run_.state.best_step = run_.state.step;
  if (folder_ != nullptr)
    save_checkpoint((folder_->*file)(), run_.header(), run_.model->parameters());
}

void Saver::load(File file) const {
  Parameters& parameters = run_.model->parameters();
  if (folder_ != nullptr) CheckpointReader((folder_->*file)()).read(parameters);
  ranks_.broadcast(parameters.values().mutable_floats());
}

}  // namespace tapeformer
