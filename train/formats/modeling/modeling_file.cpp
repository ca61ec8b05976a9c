#include "train/formats/modeling/modeling_file.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/formats/modeling/python_code.h"
#include "train/formats/modeling/torch_classes.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

constexpr std::string_view kModelingParts =
#include <modeling_parts.inc>
    ;

// A class or a function of modeling_parts.py. The first part has the imports, and no name.
struct ModelingPart {
  std::string name, code;
};

// Without the lines that are meant for models of other traits.
std::vector<ModelingPart> parts_for(const std::map<std::string, bool>& traits) {
  std::vector<ModelingPart> parts(1);
  const std::string_view text = kModelingParts.substr(kModelingParts.find(R"(""")"));
  for (std::string line : split_lines(std::string(text))) {
    if (const size_t mark = line.find("  # if: "); mark != std::string::npos) {
      const bool is_wanted = line.find("# if: not ") == std::string::npos;
      if (traits.at(line.substr(line.rfind(' ') + 1)) != is_wanted) continue;
      line.resize(mark);
    }
    if (line.starts_with("def ") || line.starts_with("class ")) {
      const size_t start = line.find(' ') + 1;
      parts.push_back({line.substr(start, line.find_first_of("(:") - start)});
    }
    std::string& code = parts.back().code;
    if (!line.empty() || !(code.ends_with(":\n") || code.ends_with("\n\n"))) code += line + "\n";
  }
  for (ModelingPart& part : parts) part.code.resize(part.code.find_last_not_of('\n') + 2);
  return parts;
}

// The names in code, without the words of its docstrings.
std::set<std::string> names_used_in(std::string code) {
  for (size_t start = code.find(R"(""")"); start != std::string::npos; start = code.find(R"(""")"))
    code.erase(start, code.find(R"(""")", start + 3) + 3 - start);
  return identifiers_in(code);
}

// The imports, the model's class, and all that it uses.
std::string joined_parts(const std::vector<ModelingPart>& parts, const std::string& model_class) {
  std::set<std::string> wanted = {"", model_class};
  for (size_t before = 0; before != wanted.size();) {
    before = wanted.size();
    for (const ModelingPart& part : parts) {
      if (wanted.contains(part.name)) wanted.merge(names_used_in(part.code));
    }
  }
  CodeLines used;
  for (const ModelingPart& part : parts) {
    if (wanted.contains(part.name)) used.push_back(part.code);
  }
  return fmt::format("{}", fmt::join(used, "\n\n"));
}

ModelingFile classes_for(const ModelConfig& model) {
  const auto of_kind = [](const std::string& kind) {
    return ModelingFile{.model_class = "TapeformerFor" + kind, .auto_class = "AutoModelFor" + kind};
  };
  if (model.family == Family::kEncoderDecoder) {
    return {
        .model_class = "TapeformerForConditionalGeneration",
        .auto_class = model.reads_text() ? "AutoModelForSeq2SeqLM" : "AutoModelForSpeechSeq2Seq"};
  }
  if (model.is_embedder())
    return {.model_class = "TapeformerEmbeddingModel", .auto_class = "AutoModel"};
  if (model.predicts_tokens())
    return of_kind(model.family == Family::kEncoder ? "MaskedLM" : "CausalLM");
  return of_kind(model.pooling == Pooling::kNone ? "TokenClassification"
                                                 : "SequenceClassification");
}

// Whether they are rows of a table, which ends at the context.
bool is_table(Positions positions) {
  return positions == Positions::kLearned || positions == Positions::kSinusoidal;
}

// Throws an InputError that says why not, if there can be none.
RecordedPass record_with_cache(const Transformer& model, RecordingOptions options) {
  if (!model.can_use_cache()) refuse("its block was not registered as one that supports a cache");
  if (!model.can_pad_left()) refuse("with a cache, padding would change what its block computes");
  options.cache = options.padding = true;
  RecordedPass pass = record_model(model, options);
  if (std::ranges::count(pass.steps, "cache", &RecordedStep::op) == 0)
    refuse("its block keeps nothing in a cache");
  return pass;
}

}  // namespace

ModelingFile make_modeling_file(const Transformer& model) try {
  const ModelConfig& config = model.config();
  ModelingFile file = classes_for(config);
  const RecordingOptions options{
      .token_types = config.token_types > 1 && config.family != Family::kEncoderDecoder,
      .marks_blocks = true,
      .ends_before_head = config.is_embedder()};
  std::optional<RecordedPass> cached;
  try {
    if (config.predicts_tokens() && config.family != Family::kEncoder)
      cached = record_with_cache(model, options);
  } catch (const InputError& error) {
    file.why_no_cache = error.what();
  }
  const bool source_table =
      config.reads_text() && is_table(config.encoder_positions.value_or(config.positions));
  std::vector<ModelingPart> parts = parts_for({{"cache", cached.has_value()},
                                               {"tokens", config.predicts_tokens()},
                                               {"table", is_table(config.positions)},
                                               {"source_table", source_table},
                                               {"types", options.token_types},
                                               {"prefix", config.family == Family::kPrefix},
                                               {"spans", config.span_positions},
                                               {"audio", !config.reads_text()}});
  std::set<std::string> global_names = identifiers_in(
      "F _ batch enumerate getattr i isinstance iter len list map max modeling_outputs next nn "
      "range self "
      "setattr super torch transformers type");
  for (const ModelingPart& part : parts) global_names.insert(part.name);
  TorchClasses classes =
      write_torch_classes(model, cached ? *cached : record_model(model, options), global_names);
  std::ranges::find(parts, "Network", &ModelingPart::name)->code = classes.code;
  file.code = joined_parts(parts, file.model_class);
  file.constants = std::move(classes.constants);
  return file;
} catch (const InputError& error) {
  refuse("hf cannot hold the block {}: {}", model.config().block, error.what());
}

}  // namespace tapeformer
