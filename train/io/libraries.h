#pragma once

// The jobs that are left to their makers' Python libraries. The Python package supplies them. In
// the bare program, each throws an InputError that says what to install.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tapeformer {

// A tokenizer.json in Hugging Face's `tokenizers`. Any number of threads may use one at once.
class LibraryTokenizer {
 public:
  virtual ~LibraryTokenizer() = default;

  // Without the tokens that frame a text, and neither padded nor truncated.
  virtual std::vector<int32_t> encode(std::string_view text) const = 0;
  // With the names of special tokens.
  virtual std::string decode(std::span<const int32_t> ids) const = 0;
};

// The next rows of a table, as a JSON array of objects, or nothing at its end.
class LibraryRows {
 public:
  virtual ~LibraryRows() = default;

  virtual std::optional<std::string> next_batch() = 0;
};

// The next samples of a recording, or none at its end.
class LibrarySamples {
 public:
  virtual ~LibrarySamples() = default;
  virtual std::vector<float> next_block() = 0;
};

// Failures are InputErrors. Those of a file do not name it, which is left to the caller.
class Libraries {
 public:
  virtual ~Libraries() = default;

  // Fetches those files of the model ORG/NAME that match `patterns` into Hugging Face's cache, and
  // returns their folder. This is our only use of the network.
  virtual std::filesystem::path download_model(const std::string& name,
                                               const std::vector<std::string>& patterns) const;

  virtual std::shared_ptr<const LibraryTokenizer> open_tokenizer(const std::string& json) const;

  // Reads only `columns`. If the file lacks one, rows have all of its own columns, each null.
  virtual std::unique_ptr<LibraryRows> open_parquet(const std::filesystem::path& file,
                                                    const std::vector<std::string>& columns) const;

  // As transformers' apply_chat_template. `messages_json` is an array, and `variables_json` an
  // object of what else the template may use, such as {"bos_token": "<s>"}.
  virtual std::string render_chat(const std::string& chat_template,
                                  const std::string& messages_json,
                                  const std::string& variables_json,
                                  bool add_generation_prompt) const;
  // The mean of its channels, at `rate` samples a second.
  virtual std::unique_ptr<LibrarySamples> open_audio(const std::filesystem::path& file,
                                                     int rate) const;
  // For each run of `length` values, the squared magnitudes of its length / 2 + 1 frequencies.
  virtual std::vector<float> power_spectra(std::span<const float> frames, int length) const;
};

const Libraries& libraries();
// For a front end to call once, before any work. `supplied` must last as long as the process.
void supply_libraries(const Libraries& supplied);

}  // namespace tapeformer
