#include "train/cli/command.h"
#include "train/config/config_value.h"
#include "train/data/batch.h"
#include "train/io/npy.h"
#include "train/models/loading.h"
#include "train/models/model.h"

namespace tapeformer::cli {
namespace {

Ids parse_ids(const std::string& flag, const std::string& list, int64_t vocabulary) {
  Ids ids;
  try {
    for (const std::string& word : split_list(list)) {
      ids.push_back(static_cast<int32_t>(integer(0, vocabulary - 1).read({{word}})));
    }
  } catch (const InputError& error) {
    refuse("{}: {}", flag, error.what());
  }
  if (ids.empty()) refuse("{} needs at least one id", flag);
  return ids;
}

struct Logits {
  Positionals model;
  std::optional<std::string> prompt, ids, decoder_ids;
  int64_t prefix_length = INT64_MAX;
  std::string out;

  Command describe() {
    return {"logits", "Write the f32 logits [tokens, vocabulary] of one sequence",
            "runs/shakespeare-1 --prompt ROMEO: --out logits.npy",
            model.as_model(
                {{"--prompt", &prompt, "The sequence, as text"},
                 {"--ids", &ids, "The sequence, as ids: 1,2,3"},
                 {"--decoder-ids", &decoder_ids,
                  "What a second stack reads; by default its start token"},
                 {"--prefix-length", &prefix_length, "For a prefix model; by default all of it"},
                 {"--out", &out, "The .npy file", true}})};
  }

  int run() const {
    if (prompt.has_value() == ids.has_value()) refuse("give one of --prompt and --ids");
    const Model loaded(open_for_answers(model.path, model.overrides));
    const int64_t vocabulary = *loaded.config().model.vocab_size;
    std::optional<Ids> second;
    if (decoder_ids) second = parse_ids("--decoder-ids", *decoder_ids, vocabulary);
    Example example = loaded.example(
        ids ? parse_ids("--ids", *ids, vocabulary) : loaded.sequence_of(*prompt), second);
    example.prefix = static_cast<int32_t>(std::min<int64_t>(prefix_length, example.prefix));
    const UseCompute in_use(loaded.compute().in_f32());
    const Tensor logits = loaded.transformer()(collate(std::span(&example, 1)).input).value();
    write_npy(out, logits.reshaped({logits.rows(), logits.columns()}));
    return 0;
  }
};

}  // namespace

Command logits_command() { return make_command<Logits>(); }

}  // namespace tapeformer::cli
