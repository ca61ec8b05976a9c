#include "train/cli/command.h"
#include "train/config/config_value.h"
#include "train/data/batch.h"
#include "train/io/npy.h"
#include "train/models/stored_model.h"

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

Ids sequence_of(const Task& task, const std::string& text) {
  const Ids ids = task.framed(task.tokenizer().encode(text));
  return ids.empty() ? task.prompt({}).tokens : ids;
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
    const StoredModel stored(model.path, model.overrides);
    const int64_t vocabulary = *stored.config().model.vocab_size;
    Example example{.tokens = ids ? parse_ids("--ids", *ids, vocabulary)
                                  : sequence_of(*stored.task(), *prompt)};
    example.prefix = static_cast<int32_t>(std::min(prefix_length, std::ssize(example.tokens)));
    if (stored.config().model.family == Family::kEncoderDecoder) {
      if (!decoder_ids && !stored.has_tokenizer()) refuse("this model needs --decoder-ids too");
      example.source = example.tokens;
      example.tokens = decoder_ids ? parse_ids("--decoder-ids", *decoder_ids, vocabulary)
                                   : Ids{stored.task()->special().start};
    } else if (decoder_ids) {
      refuse("--decoder-ids is for an encoder-decoder, and this model has one stack");
    }
    const Tensor logits = (*stored.load())(collate(std::span(&example, 1)).input).value();
    write_npy(out, logits.reshaped({logits.rows(), vocabulary}));
    return 0;
  }
};

}  // namespace

Command logits_command() { return make_command<Logits>(); }

}  // namespace tapeformer::cli
