#pragma once

#include <fstream>
#include <optional>

#include "train/config/config.h"
#include "train/formats/metadata.h"

namespace tapeformer {

constexpr std::string_view kCheckpointMagic = "TAPEFORM";

// What the spike score of one value needs of a run's steps; see train/engine/spikes.h.
struct SpikeHistory {
  std::vector<float> recent;  // the oldest first
  int64_t steps = 0, spikes = 0;
};

// How far a run has come. Randomness is a function of the step, so this is all its state.
struct RunState {
  int64_t step = 0;
  std::optional<double> best_score;  // on the fixed windows; lower is better
  uint32_t data_fingerprint = 0;
  std::vector<float> initial_logits;
  bool evaluation_due = false;  // a stop cut short this step's evaluation
  int64_t best_step = 0;
  std::optional<uint32_t> frozen_checksum;  // from save_frozen_weights, if they are kept apart
  std::optional<int64_t> tokens;  // read in all the steps so far, unless it began with format 1
  // The batch sizes that the run has had before this one, by the last step that had each.
  std::map<int64_t, int64_t> earlier_batch_sizes;
  SpikeHistory loss_spikes, gradient_spikes;
  // How many of the last steps in a row have called Task::stop_run; and its reason, once they are
  // enough.
  int64_t steps_asking_to_stop = 0;
  std::string stop_reason;

  // Whether something that happens every `interval` steps is due. 0 means never.
  bool is_at_multiple_of(int64_t interval) const { return interval > 0 && step % interval == 0; }
};

struct CheckpointHeader {
  Config config;
  std::optional<Tokenizer> tokenizer;
  RunState state;
  ModelMetadata metadata;
};

// Throws an InputError if a checkpoint could not hold it.
void check_storable(const ModelMetadata& metadata);

// A header as bytes, for another rank, and the way back. `name` stands for it in errors.
std::string pack_header(const CheckpointHeader& header);
CheckpointHeader unpack_header(const std::string& bytes, const std::string& name);

// Replaces `path` atomically; the file that was there becomes `keep_old_as`, if that is given.
// `moments` are laid out like the parameters, and may be none.
void save_checkpoint(const std::filesystem::path& path, const CheckpointHeader& header,
                     const Parameters& parameters, const std::vector<Tensor>& moments = {},
                     const std::filesystem::path& keep_old_as = {});

// Throws an InputError unless a model that is saved by hand may take the place of `path`: that of
// another such model may be taken, and that of a run's checkpoint may not.
void check_free_for_a_model(const std::filesystem::path& path);

// Writes the frozen parameters to one file in `folder`, for the checkpoints there to share, and
// returns what they must give as their frozen_checksum. Throws an InputError if a checkpoint there
// needs other ones.
uint32_t save_frozen_weights(const std::filesystem::path& folder, const Parameters& parameters);

// A file that is cut short or fails a checksum, so that an earlier one may be tried.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

// Reads the header at once, and the tensors when asked.
class CheckpointReader {
 public:
  explicit CheckpointReader(const std::filesystem::path& path);
  // Whether the file starts as a checkpoint does.
  static bool recognises(const std::filesystem::path& path);

  const CheckpointHeader& header() const { return header_; }
  // Allocates and fills the parameters, and the moments if any are given. Checks the whole file.
  // The model may have the training window as its context, or the metadata's true one.
  void read(Parameters& parameters, const std::vector<Tensor>& moments = {});

 private:
  // How many elements have been read, by a parameter's name and by moment.
  using Filled = std::map<std::pair<std::string, size_t>, int64_t>;

  CheckpointReader() = default;
  void open(const std::filesystem::path& path);
  CheckpointReader open_frozen_weights() const;
  // Returns the checksum of their values, if the header has a frozen_checksum.
  uint32_t read_chunks(const Parameters& parameters, const std::vector<Tensor>& moments,
                       Filled& filled);
  // Also fills in the later rows.
  void check_filled(const Parameters& parameters, bool with_moments, Filled& filled) const;
  Shape stored_shape(const Parameter& parameter) const;
  std::string read_bytes(int64_t count);
  std::string read_record();
  // The rows that the metadata holds for a table of the true context. Empty for any other.
  std::string_view later_rows(const Parameter& parameter) const;
  [[noreturn]] void damaged(const std::string& cause) const;

  std::string name_;
  std::ifstream file_;
  int64_t size_ = 0, position_ = 0, first_tensor_ = 0;
  CheckpointHeader header_;
  size_t moments_ = 0;
};

}  // namespace tapeformer
