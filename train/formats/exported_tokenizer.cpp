#include "train/formats/exported_tokenizer.h"

#include "train/formats/hugging_face_files.h"
#include "train/formats/tokenizer_config.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

// A tagger has learnt each word with a space before it, which matters only to a BPE.
bool needs_prefix_space(const StoredModel& source) {
  return is_tagger(source.config.model) && !source.tokenizer->tables().merges.pairs().empty();
}

// An encoder-decoder reads any opening tokens, a text and the end token, even if its tokenizer came
// from a model that frames texts in another way.
Tokenizer with_model_framing(const StoredModel& source) {
  const ModelConfig& model = source.config.model;
  const Tokenizer& tokenizer = *source.tokenizer;
  const int32_t end = SpecialTokens(tokenizer).end;
  if (model.family != Family::kEncoderDecoder || !model.reads_text() ||
      end == SpecialTokens::kAbsent ||
      (tokenizer.tables().before == SpecialTokens(tokenizer).opening &&
       tokenizer.tables().after == Ids{end}))
    return tokenizer;
  Json document = Json::parse(tokenizer.json());
  document["post_processor"] = nullptr;
  return Tokenizer(document.dump(), "the tokenizer").closed_with(end);
}

// A published tokenizer.json may crop and pad to whatever length its maker last asked for. We crop
// only a text that is pooled into one answer, and pad only on the right.
void crop_and_pad_as_we_do(Json& document, const StoredModel& source) {
  const ModelConfig& model = source.config.model;
  if (model.pooling != Pooling::kNone) {
    const bool crops_start =
        source.tokenizer
            ? source.tokenizer->tables().crops_start
            : member(source.metadata.json("tokenizer_config.json"), "truncation_side") == "left";
    document["truncation"] = {{"max_length", input_limit(source)},
                              {"strategy", "LongestFirst"},
                              {"direction", crops_start ? "Left" : "Right"},
                              {"stride", 0}};
  } else if (document.contains("truncation")) {
    document["truncation"] = nullptr;
  }
  if (!member(document, "padding").is_object()) return;
  document["padding"].update(
      {{"strategy", "BatchLongest"}, {"direction", "Right"}, {"pad_to_multiple_of", nullptr}});
}

// A tokenizer that only the Python package can read passes through, with our cropping.
std::string unread_tokenizer(const StoredModel& source) {
  const auto file = source.metadata.files.find("tokenizer.json");
  if (file == source.metadata.files.end()) return "";
  if (member(source.metadata.json("config_sentence_transformers.json"), "default_prompt_name")
          .is_string())
    refuse("this embedder's default prompt needs its tokenizer: {}", source.why_no_tokenizer);
  Json document = source.metadata.json("tokenizer.json");
  crop_and_pad_as_we_do(document, source);
  return document.dump();
}

// Whether transformers would change the tokenizer by the settings that came with it.
bool is_rebuilt_otherwise(const StoredModel& source) {
  const Tokenizer& tokenizer = *source.tokenizer;
  return configured(tokenizer, source.metadata, tokenizer.size()).json() != tokenizer.json();
}

// CTranslate2 loads no model unless these three have names. As in GPT-2's files, the end token
// stands in for the others. An ordinary character cannot, as transformers would then leave it out
// of what it decodes. So with no end token, two are empty, which is enough for some types.
void name_what_ctranslate2_needs(Json& settings, const Tokenizer& tokenizer) {
  const int32_t end = SpecialTokens(tokenizer).end;
  const std::string name = end == SpecialTokens::kAbsent ? "" : tokenizer.bytes_of(end);
  const Ids& before = tokenizer.tables().before;
  set_unless_given(settings, "bos_token", before.empty() ? name : tokenizer.bytes_of(before[0]));
  set_unless_given(settings, "eos_token", name);
  if (!name.empty()) set_unless_given(settings, "unk_token", name);
}

// For the one class that takes tokenizer.json as it is. Others rebuild it, and lose characters.
void describe_plain_tokenizer(Json& settings, const StoredModel& source) {
  const ModelConfig& model = source.config.model;
  const Tokenizer& tokenizer = *source.tokenizer;
  const SpecialTokens special(tokenizer);
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  settings["model_max_length"] = input_limit(source);
  set_unless_given(settings, "clean_up_tokenization_spaces", false);
  const auto named = [&](const char* name) {
    return tokenizer.find_added(name).value_or(SpecialTokens::kAbsent);
  };
  for (const auto& [key, id] : {std::pair("eos_token", special.end),
                                {"pad_token", padding_id(tokenizer)},
                                {"mask_token", special.mask},
                                {"cls_token", named("[CLS]")},
                                {"sep_token", named("[SEP]")},
                                {"unk_token", named("[UNK]")}}) {
    if (id != SpecialTokens::kAbsent) set_unless_given(settings, key, tokenizer.bytes_of(id));
  }
  const bool is_own = !source.metadata.files.contains("tokenizer_config.json");
  if (is_own && model.family != Family::kEncoder && model.predicts_tokens())
    name_what_ctranslate2_needs(settings, tokenizer);
  // generate() needs a batch padded on the left, which changes nothing where positions are
  // relative.
  if (model.positions == Positions::kRope && model.family != Family::kEncoder)
    set_unless_given(settings, "padding_side", "left");
}

}  // namespace

bool is_tagger(const ModelConfig& model) {
  return !model.predicts_tokens() && model.pooling == Pooling::kNone;
}

int64_t input_limit(const StoredModel& source) {
  const ModelConfig& model = source.config.model;
  if (!model.predicts_tokens()) return source.config.row_limit();
  return model.reads_text() ? model.source_context() : model.context;
}

std::string tokenizer_for_folder(const StoredModel& source) {
  const std::string before = with_model_framing(source).json();
  const Json given = Json::parse(before);
  Json document = given;
  crop_and_pad_as_we_do(document, source);
  // transformers' plain class, which ModernBERT has, takes this from no other file.
  if (needs_prefix_space(source) && !source.stored_vocabulary &&
      member(member(document, "pre_tokenizer"), "type") == "ByteLevel")
    document["pre_tokenizer"]["add_prefix_space"] = true;
  return document == given ? before : document.dump();
}

std::string standalone_tokenizer(const StoredModel& source) {
  if (!source.tokenizer) return unread_tokenizer(source);
  std::string prefix =
      needs_prefix_space(source) && !source.tokenizer->tables().add_prefix_space ? " " : "";
  if (source.config.model.is_embedder()) prefix = source.tokenizer->default_prompt();
  if (prefix.empty()) return tokenizer_for_folder(source);
  Json document = Json::parse(tokenizer_for_folder(source));
  Json steps = Json::array({{{"type", "Prepend"}, {"prepend", prefix}}});
  if (!member(document, "normalizer").is_null()) steps.push_back(document["normalizer"]);
  document["normalizer"] = {{"type", "Sequence"}, {"normalizers", steps}};
  return document.dump();
}

Json tokenizer_settings(const StoredModel& source, bool keeps_its_type) {
  Json settings = source.metadata.json("tokenizer_config.json");
  for (const char* path : {"name_or_path", "tokenizer_file", "special_tokens_map_file"})
    settings.erase(path);
  if (!source.tokenizer) return settings;
  const ModelConfig& model = source.config.model;
  if (!keeps_its_type || settings.empty() || is_rebuilt_otherwise(source))
    describe_plain_tokenizer(settings, source);
  if (settings.contains("truncation_side"))
    settings["truncation_side"] = source.tokenizer->tables().crops_start ? "left" : "right";
  if (!model.predicts_tokens() && !source.stored_vocabulary) {
    settings["model_max_length"] = input_limit(source);
    if (model.family == Family::kDecoder) {
      const int32_t padding =
          classifier_padding_id(*source.tokenizer).value_or(padding_id(*source.tokenizer));
      settings["pad_token"] = source.tokenizer->bytes_of(padding);
    }
    if (model.family == Family::kDecoder || settings.contains("padding_side"))
      settings["padding_side"] = "right";
    if (needs_prefix_space(source)) settings["add_prefix_space"] = true;
  }
  // transformers 5's name for that class, which 4 does not know.
  if (member(settings, "tokenizer_class") == "TokenizersBackend")
    settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (member(settings, "tokenizer_class") == "PreTrainedTokenizerFast") {
    // By default it also gives token types, which GPT-2 would add to its embeddings as tokens.
    Json inputs = {"input_ids", "attention_mask"};
    if (model.token_types > 1) inputs.push_back("token_type_ids");
    set_unless_given(settings, "model_input_names", inputs);
  }
  return settings;
}

const char* splitting_name(const TokenizerTables& tables) {
  // Llama 3's pattern is Qwen's, with up to three digits together.
  std::string llama3(kQwen2Pattern);
  llama3.insert(llama3.find("| ?[^"), "{1,3}");
  using Patterns = std::vector<std::string>;
  if (tables.kind != TokenizerTables::kBytes || tables.add_prefix_space) return nullptr;
  if (tables.patterns == Patterns{llama3}) return tables.whole_words_first ? "llama-bpe" : "dbrx";
  if (tables.whole_words_first) return nullptr;
  if (tables.patterns == Patterns{std::string(kGpt2Pattern)}) return "gpt-2";
  if (tables.patterns == Patterns{"\\p{N}", std::string(kGpt2Pattern)}) return "smollm";
  return tables.patterns == Patterns{std::string(kQwen2Pattern)} ? "qwen2" : nullptr;
}

bool reads_text_as_qwen2(const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  const char* name = splitting_name(tables);
  return name != nullptr && name == std::string_view("qwen2") && tables.normalizer.compose &&
         !tables.normalizer.is_berts();
}

}  // namespace tapeformer
