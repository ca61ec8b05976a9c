#include "train/formats/ollama.h"

#include <algorithm>

#include "train/formats/exported_tokenizer.h"
#include "train/formats/gguf_vocabulary.h"
#include "train/formats/hugging_face_files.h"
#include "train/io/progress.h"
#include "train/tasks/chat_layout.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

constexpr std::string_view kModelfileStart = "# Written by tapeformer.";

// After a line by which a later export can tell that it is ours, and unchanged.
std::string signed_modelfile(std::string_view body) {
  return fmt::format("{} The next export replaces it, unless you edit it. CRC-32: {:08x}\n{}",
                     kModelfileStart, checksum(body), body);
}

// A Go template's action that writes `text`. With these escapes, no text can end the string, the
// action or the Modelfile's TEMPLATE.
std::string go_text(std::string_view text) {
  if (text.empty()) return "";
  std::string escaped;
  for (const char byte : text) {
    if (byte == '\n') {
      escaped += "\\n";
    } else if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\') {
      escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    } else {
      escaped += byte;
    }
  }
  return "{{ \"" + escaped + "\" }}";
}

// Ollama adds the tokenizer's own start token, so the template must leave that out.
void remove_start_token(ChatLayout& layout, const Tokenizer& tokenizer) {
  if (!tokenizer.tables().after.empty())
    refuse("Ollama would end each prompt with {}", tokenizer.bytes_of(tokenizer.tables().after[0]));
  if (tokenizer.tables().before.empty()) return;
  const std::string& start = tokenizer.bytes_of(tokenizer.tables().before[0]);
  const auto remove_from = [&](std::string& text) {
    if (!text.starts_with(start))
      refuse("Ollama would start each prompt with {}, which its chat template does not", start);
    text.erase(0, start.size());
  };
  remove_from(layout.before_first_question);
  if (layout.has_system) remove_from(layout.before_system);
}

// Go's templates can raise an error only by naming one that does not exist.
std::string go_template(const ChatLayout& layout) {
  std::string text = "{{ $last := \"\" }}{{ range .Messages }}";
  const char* keyword = "if";
  const auto add = [&](const char* last, const char* role, const std::string& before) {
    text += fmt::format("\n{{{{- {} and (eq $last \"{}\") (eq .Role \"{}\") }}}}{}",
                        std::exchange(keyword, "else if"), last, role, go_text(before));
  };
  add("", "user", layout.before_first_question);
  if (layout.has_system) {
    add("", "system", layout.before_system);
    add("system", "user", layout.after_system);
  }
  add("user", "assistant", layout.before_answer);
  add("assistant", "user", layout.before_later_question);
  return text + R"(
{{- else }}{{ template "this model has no place for a message of that role there" . }}
{{- end }}{{ .Content }}{{ $last = .Role }}
{{- end }}
{{- if eq $last "user" }})" +
         go_text(layout.after_last_question) + "{{ end }}";
}

std::string sampling_parameters(const StoredModel& source) {
  Json settings = generation_settings(source);
  set_unless_given(settings, "repetition_penalty", 1);  // Ollama would apply one of its own
  // Without a limit, a model that has no end token would write ten contexts.
  std::string text = fmt::format("PARAMETER num_predict {}\n", source.config.model.context);
  for (const auto& [theirs, name] : {std::pair("repetition_penalty", "repeat_penalty"),
                                     {"temperature", "temperature"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"}}) {
    if (member(settings, theirs).is_number())
      text += fmt::format("PARAMETER {} {}\n", name, settings[theirs].get<double>());
  }
  if (member(settings, "top_k").is_number_integer())
    text += fmt::format("PARAMETER top_k {}\n", settings["top_k"].get<int64_t>());
  return text;
}

std::string modelfile_for(const std::filesystem::path& gguf, const ArchitectureMatch& match,
                          const StoredModel& source) {
  const Tokenizer* tokenizer = source.tokenizer ? &*source.tokenizer : nullptr;
  if (const std::string obstacle = ollama_obstacle(match, tokenizer); !obstacle.empty())
    throw InputError(obstacle);
  const std::string name = gguf.filename();
  if (std::ranges::any_of(name, [](uint8_t byte) { return byte < ' '; }))
    refuse("it cannot name a file that has a control character in its name");
  // Ollama's own context of 4096 tokens or more is cut to the model's, which may be far longer.
  constexpr int64_t kLongestContext = 4096;
  std::string text = fmt::format("FROM \"./{}\"\nPARAMETER num_ctx {}\n", name,
                                 std::min(input_limit(source), kLongestContext));
  if (!source.config.model.predicts_tokens()) return text;
  text += sampling_parameters(source);
  if (tokenizer == nullptr || chat_template_of(source).empty())
    return text + "TEMPLATE {{ .Prompt }}\n";
  ChatLayout layout = chat_layout_of(*make_task(source.config, *tokenizer));
  remove_start_token(layout, *tokenizer);
  return text + R"(TEMPLATE """)" + go_template(layout) + "\"\"\"\n";
}

std::filesystem::path beside_gguf(std::filesystem::path gguf, const char* ending) {
  if (gguf.extension() == ".gguf") gguf.replace_extension();
  return gguf += ending;
}

std::filesystem::path modelfile_beside(const std::filesystem::path& gguf) {
  return beside_gguf(gguf, ".Modelfile");
}

std::filesystem::path ollamas_own_gguf(const std::filesystem::path& gguf) {
  return beside_gguf(gguf, ".ollama.gguf");
}

}  // namespace

std::string ollama_obstacle(const ArchitectureMatch& match, const Tokenizer* tokenizer) {
  if (std::ranges::max(match.native.window) == 1) return "it needs a model.window of 2 or more";
  const char* assumed = match.architecture->gguf->ollama_splitting;
  if (assumed == nullptr || tokenizer == nullptr || has_no_merges(tokenizer->tables())) return "";
  const char* own = splitting_name(tokenizer->tables());
  if (own != nullptr && std::string_view(own) == assumed) return "";
  return fmt::format("it cuts the text of every {} into words as data.bpe_pattern={} does",
                     match.architecture->gguf->name,
                     std::string_view(assumed) == "gpt-2" ? "gpt2" : assumed);
}

std::string write_for_ollama(const std::filesystem::path& gguf, const ArchitectureMatch& match,
                             const Transformer& model, const StoredModel& source,
                             NumberFormat format) {
  const bool needs_own_file = std::ranges::max(match.native.window) > 0;
  const std::filesystem::path weights = needs_own_file ? ollamas_own_gguf(gguf) : gguf;
  std::string modelfile;
  try {
    modelfile = modelfile_for(weights, match, source);
  } catch (const InputError& error) {
    return fmt::format(", and no Modelfile for Ollama: {}", error.what());
  }
  write_file(modelfile_beside(gguf), signed_modelfile(modelfile));
  if (needs_own_file) {
    const Silence said_once(true);
    write_gguf(weights, match, model, source, format, GgufReader::kOllama);
  }
  return fmt::format(", and beside it {} for 'ollama create -f'{}",
                     modelfile_beside(gguf).filename().string(),
                     needs_own_file ? ", which reads " + weights.filename().string() : "");
}

Paths gguf_files(const std::filesystem::path& gguf) {
  return {gguf, modelfile_beside(gguf), ollamas_own_gguf(gguf)};
}

void check_is_earlier_gguf(const std::filesystem::path& gguf) {
  for (const std::filesystem::path& file : {gguf, ollamas_own_gguf(gguf)})
    check_replaceable(file, is_our_gguf(file), "a GGUF export");
  const std::filesystem::path modelfile = modelfile_beside(gguf);
  const std::string text = start_of_file(modelfile, 1 << 20);
  check_replaceable(modelfile, text.starts_with(kModelfileStart), "a Modelfile");
  if (text.empty() || text == signed_modelfile(text.substr(text.find('\n') + 1))) return;
  refuse("{} has been edited, so it is left as it is. Move or delete it, or choose another --out",
         modelfile.string());
}

}  // namespace tapeformer
