#include "train/formats/whisper_cpp.h"

#include "train/data/audio.h"
#include "train/formats/number_formats.h"
#include "train/io/files.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

// The format has no place for a maker's name. Ours is in the first weight of the mel filters, for 0
// Hz. That is zero in every filter, and this denormal number is as good as zero.
constexpr std::string_view kMakersMark("tpf\0", 4);
constexpr size_t kHeaderWords = 14;

std::string words_of(const std::vector<int64_t>& numbers) {
  std::string bytes;
  for (const int64_t number : numbers) bytes += bytes_of_number(static_cast<int32_t>(number));
  return bytes;
}

void write_whisper_tensor(AtomicFile& file, const TensorLink& link) {
  Shape shape = link.form.shape(link.shape);
  const bool half = shape.rank() > 1 && !link.gguf.ends_with("positional_embedding");
  if (link.gguf.starts_with("encoder.conv") && shape.rank() == 1) shape = {shape[0], 1};
  std::vector<int64_t> fields = {shape.rank(), std::ssize(link.gguf), half ? 1 : 0};
  for (int axis = shape.rank(); axis-- > 0;) fields.push_back(shape[axis]);
  file.write(words_of(fields) + link.gguf);
  file.write(encode_numbers(link.form.write(Var(link.values())).value(),
                            half ? NumberFormat::kF16 : NumberFormat::kF32, link.gguf));
}

}  // namespace

void add_whisper_cpp_obstacles(ArchitectureMatch& match, const Tokenizer* tokenizer) {
  const ModelConfig& model = match.native;
  if (tokenizer == nullptr || !tokenizer->find_added("<|30.00|>") || model.source_context() != 1500)
    match.obstacles.emplace_back("it needs Whisper's own tokenizer, and its window of 30 seconds");
  if (model.activation != Activation::kGelu || model.inner_width() != 4 * model.width)
    match.obstacles.emplace_back(
        "it needs model.activation: gelu, and a model.ffn_width of 4 widths");
}

void write_whisper_cpp(const std::filesystem::path& path, const ArchitectureMatch& match,
                       const Transformer& model, const Tokenizer& tokenizer) {
  const ModelConfig& m = model.config();
  AtomicFile file(path);
  constexpr int64_t kMagic = 0x67676d6c, kMatricesInF16 = 1;
  file.write(words_of({kMagic, tokenizer.size(), m.source_context(), m.width, m.heads,
                       m.source_layers(), m.context, m.width, m.heads, m.layers, m.mel_bins,
                       kMatricesInF16, m.mel_bins, kFrequencies}));
  const std::vector<float> filters = mel_filters(m.mel_bins);
  file.write(kMakersMark);
  file.write(bytes_of(std::span(filters).subspan(1)));
  // It makes up the special tokens itself.
  const int32_t text_tokens = SpecialTokens(tokenizer).end;
  file.write(words_of({text_tokens}));
  for (int32_t id = 0; id < text_tokens; ++id)
    file.write(words_of({std::ssize(tokenizer.bytes_of(id))}) + tokenizer.bytes_of(id));
  for (const TensorLink& link : link_tensors(*match.architecture, model, match.json))
    write_whisper_tensor(file, link);
  file.commit();
}

bool is_our_whisper_cpp(const std::filesystem::path& path) {
  const std::string start = start_of_file(path, 4 * (kHeaderWords + 1));
  return start.starts_with("lmgg") && start.ends_with(kMakersMark);
}

}  // namespace tapeformer
