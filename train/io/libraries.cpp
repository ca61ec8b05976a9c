#include "train/io/libraries.h"

#include "core/check.h"

namespace tapeformer {
namespace {

// `more` names what else the job needs, as pip knows it.
[[noreturn]] void needs_package(const char* job, const char* more = "") {
  refuse(
      "{} needs our Python package, which has the same command: ./run wheel && pip install "
      "dist/*.whl{}",
      job, more);
}

const Libraries*& current_libraries() {
  static const Libraries none;
  static const Libraries* current = &none;
  return current;
}

}  // namespace

std::filesystem::path Libraries::download_model(
    const std::string& /*name*/, const std::vector<std::string>& /*patterns*/) const {
  needs_package("downloading a model");
}

std::shared_ptr<const LibraryTokenizer> Libraries::open_tokenizer(
    const std::string& /*json*/) const {
  needs_package("that library");
}

std::unique_ptr<LibraryRows> Libraries::open_parquet(
    const std::filesystem::path& /*file*/, const std::vector<std::string>& /*columns*/) const {
  needs_package("reading it", " pyarrow");
}

std::string Libraries::render_chat(const std::string& /*chat_template*/,
                                   const std::string& /*messages_json*/,
                                   const std::string& /*variables_json*/,
                                   bool /*add_generation_prompt*/) const {
  needs_package("a chat template");
}

std::unique_ptr<LibrarySamples> Libraries::open_audio(const std::filesystem::path& /*file*/,
                                                      int /*rate*/) const {
  needs_package("reading audio", " soundfile soxr");
}

std::vector<float> Libraries::power_spectra(std::span<const float> /*frames*/,
                                            int /*length*/) const {
  needs_package("a spectrogram", " soundfile soxr");
}

const Libraries& libraries() { return *current_libraries(); }

void supply_libraries(const Libraries& supplied) { current_libraries() = &supplied; }

}  // namespace tapeformer
