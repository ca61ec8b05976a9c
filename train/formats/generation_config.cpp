#include "train/formats/generation_config.h"

#include "train/data/audio.h"

namespace tapeformer {
namespace {

// From one id or a list of them.
Ids ids_in(const Json& value) {
  Ids ids;
  for (const Json& id : value) {
    if (id.is_number_unsigned() && id <= INT32_MAX) ids.push_back(id);
  }
  return ids;
}

int64_t count_in(const Json& value) {
  return value.is_number_unsigned() && value <= INT32_MAX ? value.get<int64_t>() : 0;
}

BeamRules beam_rules_in(const Json& json) {
  BeamRules rules;
  if (const Json& penalty = member(json, "length_penalty"); penalty.is_number())
    rules.length_penalty = penalty;
  if (member(json, "early_stopping") == true) rules.stop = BeamRules::kAtOnce;
  if (member(json, "early_stopping") == "never") rules.stop = BeamRules::kWhenHopeless;
  return rules;
}

// transformers takes "de", "<|de|>" or "German".
std::string language_code(const std::string& given) {
  constexpr std::string_view kNames =
      ",english=en,chinese=zh,german=de,spanish=es,russian=ru,korean=ko,french=fr,japanese=ja,"
      "portuguese=pt,turkish=tr,polish=pl,catalan=ca,dutch=nl,arabic=ar,swedish=sv,italian=it,"
      "indonesian=id,hindi=hi,finnish=fi,vietnamese=vi,hebrew=he,ukrainian=uk,greek=el,malay=ms,"
      "czech=cs,romanian=ro,danish=da,hungarian=hu,tamil=ta,norwegian=no,thai=th,urdu=ur,"
      "croatian=hr,bulgarian=bg,lithuanian=lt,latin=la,maori=mi,malayalam=ml,welsh=cy,slovak=sk,"
      "telugu=te,persian=fa,latvian=lv,bengali=bn,serbian=sr,azerbaijani=az,slovenian=sl,"
      "kannada=kn,estonian=et,macedonian=mk,breton=br,basque=eu,icelandic=is,armenian=hy,"
      "nepali=ne,mongolian=mn,bosnian=bs,kazakh=kk,albanian=sq,swahili=sw,galician=gl,marathi=mr,"
      "punjabi=pa,sinhala=si,khmer=km,shona=sn,yoruba=yo,somali=so,afrikaans=af,occitan=oc,"
      "georgian=ka,belarusian=be,tajik=tg,sindhi=sd,gujarati=gu,amharic=am,yiddish=yi,lao=lo,"
      "uzbek=uz,faroese=fo,haitian creole=ht,pashto=ps,turkmen=tk,nynorsk=nn,maltese=mt,"
      "sanskrit=sa,luxembourgish=lb,myanmar=my,tibetan=bo,tagalog=tl,malagasy=mg,assamese=as,"
      "tatar=tt,hawaiian=haw,lingala=ln,hausa=ha,bashkir=ba,javanese=jw,sundanese=su,"
      "cantonese=yue,burmese=my,valencian=ca,flemish=nl,haitian=ht,letzeburgesch=lb,pushto=ps,"
      "panjabi=pa,moldavian=ro,moldovan=ro,sinhalese=si,castilian=es,mandarin=zh,";
  std::string name = case_folded(given);
  if (name.starts_with("<|") && name.ends_with("|>")) return name.substr(2, name.size() - 4);
  const size_t entry = kNames.find("," + name + "=");
  if (entry == std::string_view::npos) return name;
  const std::string_view rest = kNames.substr(entry + name.size() + 2);
  return std::string(rest.substr(0, rest.find(',')));
}

}  // namespace

const std::vector<std::string>& decoding_keys() {
  static const std::vector<std::string> keys = {
      "repetition_penalty", "no_repeat_ngram_size",  "bad_words_ids",
      "suppress_tokens",    "begin_suppress_tokens", "forced_bos_token_id",
      "min_length",         "min_new_tokens",        "language",
      "forced_decoder_ids", "length_penalty",        "early_stopping"};
  return keys;
}

void account_for_generation(KnownKeys& keys, bool in_force) {
  // Read by with_declared_roles.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"})
    keys.use(key);
  for (const std::string& key : decoding_keys()) keys.optional(key);
  // How to search or sample, and for how long, is up to the options of each command.
  keys.harmless({"do_sample",
                 "temperature",
                 "top_k",
                 "top_p",
                 "top_h",
                 "min_p",
                 "typical_p",
                 "epsilon_cutoff",
                 "eta_cutoff",
                 "num_beams",
                 "num_beam_groups",
                 "diversity_penalty",
                 "penalty_alpha",
                 "num_return_sequences",
                 "max_length",
                 "max_new_tokens",
                 "max_time",
                 "forced_eos_token_id",
                 "renormalize_logits",
                 "remove_invalid_values"});
  // Speed, memory and the form of the result.
  keys.harmless({"use_cache", "cache_*", "max_cache_len", "return_legacy_cache", "low_memory",
                 "compile_config", "disable_compile", "continuous_batching_config",
                 "prefill_chunk_size", "use_mtp", "speculation_type", "is_assistant", "assistant_*",
                 "num_assistant_*", "target_lookbehind", "prompt_lookup_num_tokens",
                 "max_matching_ngram_size", "output_*", "return_dict_in_generate"});
  // Notes, and keys for other programs.
  keys.harmless({"transformers_version", "_from_model_config", "_commit_hash",
                 "_original_object_hash", "tapeformer_*", "generation_kwargs",
                 "attn_implementation", "trust_remote_code", "chat_format", "max_window_size",
                 "presence_penalty", "frequency_penalty"});
  // Whisper's. We find its tokens by their names, and `transcribe` has options for the rest.
  keys.harmless({"lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id",
                 "prev_sot_token_id", "max_initial_timestamp_index", "return_timestamps",
                 "return_token_timestamps", "alignment_heads", "num_frames",
                 "condition_on_prev_tokens", "prompt_condition_type", "*_threshold",
                 "force_unique_generate_call"});
  // Those that we lack, with the values that turn them off.
  const Json none = Json::array();
  const std::map<std::string, std::vector<Json>> lacking = {
      {"stop_strings", {none}},
      {"sequence_bias", {none, Json::object()}},
      {"force_words_ids", {none}},
      {"constraints", {none}},
      {"guidance_scale", {1}},
      {"encoder_repetition_penalty", {1}},
      {"encoder_no_repeat_ngram_size", {0}},
      {"exponential_decay_length_penalty", {}},
      {"token_healing", {false}},
      {"watermarking_config", {}},
      {"dola_layers", {}},
      {"task", {"transcribe"}}};
  for (const auto& [key, off] : lacking) {
    keys.use(key);
    if (in_force) keys.only(key, off, "To generate without it, add it to the setting init_ignore");
  }
  const Json& penalty = keys.use("repetition_penalty");
  if (in_force && !penalty.is_null() && !(penalty.is_number() && penalty > 0))
    keys.unsupported("repetition_penalty", "It must be a number above 0");
}

std::shared_ptr<const DecodingRules> decoding_rules_of(const ModelMetadata& metadata) {
  const Json json = metadata.generation_config();
  DecodingRules rules;
  if (const Json& penalty = member(json, "repetition_penalty"); penalty.is_number() && penalty > 0)
    rules.repetition_penalty = penalty;
  rules.no_repeat_ngram = count_in(member(json, "no_repeat_ngram_size"));
  rules.ends = ids_in(member(json, "eos_token_id"));
  for (const Json& run : member(json, "bad_words_ids")) {
    const Ids ids = ids_in(run);
    const bool is_an_end = ids.size() == 1 && std::ranges::count(rules.ends, ids[0]) > 0;
    if (!is_an_end) rules.banned.push_back(ids);
  }
  for (const int32_t id : ids_in(member(json, "suppress_tokens"))) rules.banned.push_back({id});
  rules.banned_first = ids_in(member(json, "begin_suppress_tokens"));
  for (const int32_t id : ids_in(member(json, "forced_bos_token_id"))) rules.forced_second = id;
  rules.min_answer = count_in(member(json, "min_new_tokens"));
  if (member(json, "min_new_tokens").is_null())
    rules.min_length = count_in(member(json, "min_length"));
  if (const BeamRules beams = beam_rules_in(json); beams != BeamRules()) rules.beams = beams;
  return rules == DecodingRules{.ends = rules.ends} ? nullptr
                                                    : std::make_shared<DecodingRules>(rules);
}

std::optional<std::string> declared_language(const ModelMetadata& metadata,
                                             const Tokenizer& tokenizer) {
  const Json json = metadata.generation_config();
  if (const Json& given = member(json, "language"); !given.is_null()) {
    std::string code = given.is_string() ? language_code(given) : "";
    if (!tokenizer.find_added("<|" + code + "|>"))
      refuse("generation_config.json: language: {} is not one of the model's", given.dump());
    return code;
  }
  if (!member(json, "task").is_null()) return std::nullopt;
  // Older files give pairs of a place and its token. The language comes first.
  std::optional<std::string> code;
  for (const Json& pair : member(json, "forced_decoder_ids")) {
    const Ids forced = ids_in(pair);
    if (forced.size() != 2 || forced[1] >= tokenizer.size()) continue;
    const std::string& token = tokenizer.bytes_of(forced[1]);
    if (token == "<|transcribe|>" || token == "<|notimestamps|>") continue;
    if (forced[0] != 1 || !token.starts_with("<|") || token == "<|translate|>")
      refuse("generation_config.json: forced_decoder_ids: the token {} is not supported", token);
    code = language_code(token);
  }
  return code;
}

void account_for_features(KnownKeys& keys, const ModelConfig& model) {
  keys.only("feature_extractor_type", {"WhisperFeatureExtractor"});
  keys.only("feature_size", {model.mel_bins});
  keys.only("sampling_rate", {kSampleRate});
  keys.only("n_fft", {kFrameLength});
  keys.only("hop_length", {kFrameStep});
  keys.only("chunk_length",
            {static_cast<double>(model.source_context() * kPositionStep) / kSampleRate});
  keys.only("padding_side", {"right"});
  keys.only("padding_value", {0});
  keys.only("dither", {0});
  // transformers works the first three out again, and takes do_normalize only as an argument.
  keys.harmless({"n_samples", "nb_max_frames", "mel_filters", "do_normalize",
                 "return_attention_mask", "processor_class", "_processor_class",
                 "transformers_version", "tapeformer_*"});
}

}  // namespace tapeformer
