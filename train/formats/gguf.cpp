#include "train/formats/gguf.h"

#include <algorithm>
#include <set>

#include "train/config/config_keys.h"
#include "train/data/batch.h"
#include "train/formats/exported_tokenizer.h"
#include "train/formats/hugging_face_files.h"
#include "train/io/progress.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

constexpr int64_t kAlignment = 32;

std::string gguf_string(std::string_view text) {
  return bytes_of_number(uint64_t{text.size()}) + std::string(text);
}

// The key-value section. llama.cpp is strict about types: counts are u32 and reals f32.
struct Metadata {
  enum Type : uint32_t { kU32 = 4, kI32 = 5, kF32 = 6, kBool = 7, kString = 8, kArray = 9 };

  void add(const std::string& key, Type type, const std::string& value) {
    bytes += gguf_string(key) + bytes_of_number(type) + value;
    ++entries;
  }
  void count(const std::string& key, int64_t value) {
    add(key, kU32, bytes_of_number(static_cast<uint32_t>(value)));
  }
  void real(const std::string& key, double value) {
    add(key, kF32, bytes_of_number(static_cast<float>(value)));
  }
  void text(const std::string& key, std::string_view value) {
    add(key, kString, gguf_string(value));
  }
  void array(const std::string& key, Type type, uint64_t size, const std::string& elements) {
    add(key, kArray, bytes_of_number(type) + bytes_of_number(size) + elements);
  }

  std::string bytes;
  uint64_t entries = 0;
};

bool is_plain(const TokenizerTables& tables) {
  return tables.merges.pairs().empty() && tables.kind != TokenizerTables::kWordPiece &&
         tables.kind != TokenizerTables::kWords && !tables.add_prefix_space;
}

void describe_model(Metadata& data, const std::string& architecture, const ModelConfig& model) {
  const Heads heads = model.head_layout();
  const std::string prefix = architecture + ".";
  data.text("general.architecture", architecture);
  for (const auto& [key, value] : {std::pair("vocab_size", *model.vocab_size),
                                   {"context_length", model.context},
                                   {"embedding_length", model.width},
                                   {"feed_forward_length", model.inner_width()},
                                   {"block_count", model.layers},
                                   {"attention.head_count", heads.queries},
                                   {"attention.head_count_kv", heads.keys},
                                   {"attention.key_length", heads.size},
                                   {"attention.value_length", heads.size}}) {
    data.count(prefix + key, value);
  }
  data.real(prefix + (model.norm == NormKind::kRmsNorm ? "attention.layer_norm_rms_epsilon"
                                                       : "attention.layer_norm_epsilon"),
            model.norm_eps);
  if (model.positions != Positions::kRope) return;
  const int64_t period = window_period(model);
  data.real(prefix + "rope.freq_base", model.rope_base[std::min(period, model.layers) - 1]);
  if (period == 1) return;
  data.count(prefix + "attention.sliding_window", model.window[0]);
  data.count(prefix + "attention.sliding_window_pattern", period);
  data.real(prefix + "rope.freq_base_swa", model.rope_base[0]);
}

// Characters and bytes use the "rwkv" kind, a plain longest match. It is the only kind that keeps
// every byte and needs no end token.
void describe_tokenizer(Metadata& data, const Tokenizer& tokenizer) {
  constexpr int32_t kNormal = 1;
  constexpr int32_t kControl = 3;
  constexpr int32_t kUserDefined = 4;
  const TokenizerTables& tables = tokenizer.tables();
  const bool plain = is_plain(tables);
  std::vector<int32_t> types(tokenizer.size(), kNormal);
  for (const int32_t id : tables.added)
    types[id] = tokenizer.is_special(id) ? kControl : kUserDefined;
  std::string tokens;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const std::string& bytes = tokenizer.bytes_of(id);
    std::string spelling = plain ? "" : to_byte_alphabet(bytes);
    for (const char byte : plain ? bytes : "")
      spelling += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    tokens += gguf_string(types[id] == kNormal ? spelling : bytes);
  }
  data.text("tokenizer.ggml.model", plain ? "rwkv" : "gpt2");
  data.array("tokenizer.ggml.tokens", Metadata::kString, tokenizer.size(), tokens);
  data.array("tokenizer.ggml.token_type", Metadata::kI32, types.size(),
             std::string(bytes_of(std::span(types))));
  const SpecialTokens special(tokenizer);
  int32_t end = special.end;
  if (!plain) {
    std::string merges;
    for (const auto& [left, right] : tables.merges.pairs()) {
      merges += gguf_string(to_byte_alphabet(tokenizer.bytes_of(left)) + " " +
                            to_byte_alphabet(tokenizer.bytes_of(right)));
    }
    data.array("tokenizer.ggml.merges", Metadata::kString, tables.merges.pairs().size(), merges);
    data.text("tokenizer.ggml.pre", splitting_name(tables));
    // Without an end token llama.cpp would stop at token 11. No UTF-8 text holds the byte 0xFF.
    if (end == SpecialTokens::kAbsent && tables.ids.contains("\xFF")) end = tables.ids.at("\xFF");
  }
  if (!tables.after.empty()) end = tables.after[0];
  Ids more = special.ends;
  std::erase(more, end);
  for (size_t i = 0; i < more.size(); ++i)
    data.count(fmt::format("tokenizer.ggml.{}_token_id", i == 0 ? "eot" : "eom"), more[i]);
  if (special.pad != SpecialTokens::kAbsent)
    data.count("tokenizer.ggml.padding_token_id", special.pad);
  if (tables.kind == TokenizerTables::kCharacters) {
    // With no token for an unknown character, llama.cpp would loop until it ran out of memory.
    const int32_t stand_in = tables.ids.contains(" ") ? tables.ids.at(" ") : 0;
    data.count("tokenizer.ggml.unknown_token_id", stand_in);
    note(fmt::format("llama.cpp will read each byte of a character that this model never saw as {}",
                     Json(tokenizer.bytes_of(stand_in)).dump()));
  }
  if (tables.normalizer.changes_text())
    note("llama.cpp expects text in Unicode's usual form, NFC, and does not convert it as we do");
  const auto bos = tokenizer.roles().find("bos");
  const int32_t first =
      bos != tokenizer.roles().end() && !bos->second.empty() ? bos->second[0] : end;
  for (const auto& [side, id, added] :
       {std::tuple("bos", tables.before.empty() ? first : tables.before[0], !tables.before.empty()),
        {"eos", end, !tables.after.empty()}}) {
    if (id != SpecialTokens::kAbsent)
      data.count(fmt::format("tokenizer.ggml.{}_token_id", side), id);
    data.add(fmt::format("tokenizer.ggml.add_{}_token", side), Metadata::kBool,
             bytes_of_number(added));
  }
}

void describe_generation(Metadata& data, const StoredModel& source) {
  if (const std::string chat = chat_template_of(source); !chat.empty())
    data.text("tokenizer.chat_template", chat);
  const Json settings = generation_settings(source);
  for (const auto& [theirs, key] : {std::pair("temperature", "temp"),
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"},
                                    {"repetition_penalty", "penalty_repeat"}}) {
    if (member(settings, theirs).is_number())
      data.real(std::string("general.sampling.") + key, settings[theirs]);
  }
  if (member(settings, "top_k").is_number_integer())
    data.add("general.sampling.top_k", Metadata::kI32,
             bytes_of_number(settings["top_k"].get<int32_t>()));
}

// Moves the rows (i, i + size / 2) of each head to (2i, 2i + 1).
Tensor interleaved(const Tensor& rows, int64_t head_size) {
  const Shape& shape = rows.shape();
  const Var halves(
      rows.reshaped({shape[0] / head_size, 2, head_size / 2, shape.with(0, 1).elements()}));
  return transpose(halves, 1, 2).value().reshaped(shape);
}

// llama.cpp needs vectors and positions in f32, and Q8_0 needs whole blocks in each row.
NumberFormat format_of(const TensorLink& link, NumberFormat asked) {
  if (link.shape.rank() == 1 || link.gguf.starts_with("position_embd")) return NumberFormat::kF32;
  return asked == NumberFormat::kQ8 && link.shape[1] % kQ8Block != 0 ? NumberFormat::kF16 : asked;
}

// llama.cpp divides each of RoPE's frequencies by one of these.
TensorLink rope_divisors(const ModelConfig& model, Parameters& holder) {
  RopeOptions scaled = model.rope_options(0), plain = scaled;
  plain.scaling = {};
  const int64_t pairs = scaled.heads.size / 2;
  const Parameter divisors =
      Module(holder).declare("divisors", {pairs}, ParameterGroup::kVector, Init());
  holder.allocate();
  for (int64_t i = 0; i < pairs; ++i)
    divisors.var().value().mutable_floats()[i] =
        static_cast<float>(plain.frequency(i) / scaled.frequency(i));
  return {"", "rope_freqs.weight", {}, divisors, 0, {pairs}};
}

std::string padding(int64_t size) {
  return std::string(kAlignment - 1 - (size + kAlignment - 1) % kAlignment, '\0');
}

void add_tokenizer_obstacles(std::vector<std::string>& obstacles, const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  if (tokenizer.is_foreign()) {
    return obstacles.push_back(
        fmt::format("its tokenizer has {}, which we cannot write as GGUF", tables.foreign_part));
  }
  if ((!is_plain(tables) && splitting_name(tables) == nullptr) || tables.before.size() > 1 ||
      tables.after.size() > 1)
    obstacles.emplace_back("data.tokenizer splits or frames text in a way that llama.cpp does not");
  if (tables.normalizer.is_berts())
    obstacles.emplace_back("its tokenizer has a BertNormalizer, which llama.cpp would not apply");
  const SpecialTokens special(tokenizer);
  // A decoder is never given the mask token.
  for (const int32_t id : joined({tables.strip_left, tables.strip_right})) {
    if (id == special.mask) continue;
    obstacles.push_back(fmt::format(
        "its token {} swallows the spaces beside it (lstrip or rstrip), which llama.cpp would keep",
        tokenizer.bytes_of(id)));
    break;
  }
  const Ids all_ends = joined({special.ends, tables.after});
  if (const std::set ends(all_ends.begin(), all_ends.end()); ends.size() > 3)
    obstacles.push_back(fmt::format("it has {} end tokens, where GGUF holds three", ends.size()));
}

}  // namespace

void add_gguf_obstacles(ArchitectureMatch& match, const Tokenizer* tokenizer) {
  const ModelConfig& model = match.native;
  const GgufForm& form = *match.architecture->gguf;
  const auto need = [&](bool holds, const std::string& key, const std::string& needed) {
    if (!holds)
      match.obstacles.push_back(
          fmt::format("{} is {}, where it needs {}", key, value_of({.model = model}, key), needed));
  };
  need(model.activation == form.activation, "model.activation",
       value_of({.model = {.activation = form.activation}}, "model.activation"));
  if (form.derives_head_size(model)) {
    need(model.head_layout().query_width() == model.width, "model.head_size", "width / heads");
  }
  if (!model.predicts_tokens())
    match.obstacles.emplace_back("its head gives labels or vectors, where it needs tokens");
  need(model.layers <= 512, "model.layers", "512 or fewer");
  need(*model.head_size > 1, "model.head_size", "2 or more");
  need(window_period(model) > 0, "model.window", "local layers and then a global one, repeating");
  if (tokenizer != nullptr) add_tokenizer_obstacles(match.obstacles, *tokenizer);
}

// Ours all start with the architecture and then the size of the vocabulary. Other writers go on to
// general.type or general.name.
bool is_our_gguf(const std::filesystem::path& path) {
  constexpr size_t kCounts = 24;  // the magic, the version, and the numbers of tensors and keys
  const std::string start = start_of_file(path, 256);
  return std::ranges::any_of(architectures(), [&](const Architecture& architecture) {
    if (!architecture.gguf || !start.starts_with("GGUF") || start.size() < kCounts) return false;
    Metadata first;
    first.text("general.architecture", architecture.gguf->name);
    return start.substr(kCounts).starts_with(
        first.bytes + gguf_string(architecture.gguf->name + std::string(".vocab_size")));
  });
}

void write_gguf(const std::filesystem::path& path, const ArchitectureMatch& match,
                const Transformer& model, const StoredModel& source, NumberFormat format) {
  constexpr std::array<uint32_t, 4> kTensorTypes = {0, 1, 30, 8};  // as NumberFormat
  constexpr std::array<uint32_t, 4> kFileTypes = {0, 1, 32, 7};
  const GgufForm& form = *match.architecture->gguf;
  Metadata data;
  describe_model(data, form.name, model.config());
  data.count("general.file_type", kFileTypes.at(static_cast<size_t>(format)));
  if (format == NumberFormat::kQ8) data.count("general.quantization_version", 2);
  describe_generation(data, source);
  if (source.tokenizer) {
    describe_tokenizer(data, *source.tokenizer);
  } else if (source.metadata.files.contains("tokenizer.json")) {
    refuse("gguf cannot hold this model's tokenizer: {}. Export it as hf or onnx",
           source.why_no_tokenizer);
  } else {
    data.text("tokenizer.ggml.model", "none");
    note("this model has no tokenizer, so it works from ids only, in llama.cpp as here");
  }

  std::vector<TensorLink> links = link_tensors(*match.architecture, model, match.json);
  if (form.needs_own_head && model.config().tie_embeddings) {
    links.push_back(*std::ranges::find(links, "token_embd.weight", &TensorLink::gguf));
    links.back().gguf = "output.weight";
  }
  Parameters extra;
  if (!model.config().rope_scaling.empty()) links.push_back(rope_divisors(model.config(), extra));
  std::string header = "GGUF" + bytes_of_number(uint32_t{3}) +
                       bytes_of_number(uint64_t{links.size()}) + bytes_of_number(data.entries) +
                       data.bytes;
  int64_t offset = 0;
  for (const TensorLink& link : links) {
    header += gguf_string(link.gguf) + bytes_of_number(link.shape.rank());
    for (int axis = link.shape.rank() - 1; axis >= 0; --axis)
      header += bytes_of_number(link.shape[axis]);
    header += bytes_of_number(kTensorTypes.at(static_cast<size_t>(format_of(link, format)))) +
              bytes_of_number(offset);
    offset += encoded_size(link.shape.elements(), format_of(link, format));
    offset += std::ssize(padding(offset));
  }
  AtomicFile file(path);
  file.write(header + padding(std::ssize(header)));
  for (const TensorLink& link : links) {
    const bool rotated =
        form.rotates_neighbours && (link.gguf.find(".attn_q.") != std::string::npos ||
                                    link.gguf.find(".attn_k.") != std::string::npos);
    const std::string bytes = encode_numbers(
        rotated ? interleaved(link.values(), *model.config().head_size) : link.values(),
        format_of(link, format), link.gguf);
    file.write(bytes);
    file.write(padding(std::ssize(bytes)));
  }
  file.commit();
}

}  // namespace tapeformer
