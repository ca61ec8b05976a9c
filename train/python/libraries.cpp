// Hands the functions of tapeformer/_libraries.py to the engine.

#include "train/io/libraries.h"

#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

// Runs `call` with the GIL, which the engine's threads do not hold.
template <typename Call>
auto in_python(const Call& call) {
  const nb::gil_scoped_acquire locked;
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    const auto message =
        nb::cast<nb::bytes>(nb::str(error.value()).attr("encode")("utf-8", "replace"));
    throw InputError(std::string(message.c_str(), message.size()));
  }
}

nb::object library_job(const char* name) {
  return nb::module_::import_("tapeformer._libraries").attr(name);
}

class PythonTokenizer : public LibraryTokenizer {
 public:
  explicit PythonTokenizer(nb::handle tokenizer) : tokenizer_(tokenizer) {}

  std::vector<int32_t> encode(std::string_view text) const override {
    return in_python([&] {
      return nb::cast<std::vector<int32_t>>(
          tokenizer_.get().attr("encode")(nb::bytes(text.data(), text.size())));
    });
  }

  std::string decode(std::span<const int32_t> ids) const override {
    return in_python([&] {
      return nb::cast<std::string>(
          tokenizer_.get().attr("decode")(std::vector(ids.begin(), ids.end())));
    });
  }

 private:
  SharedPyObject tokenizer_;
};

class PythonBatches : public LibraryRows {
 public:
  explicit PythonBatches(nb::handle batches) : batches_(batches) {}

  std::optional<std::string> next_batch() override {
    return in_python([&] {
      const nb::object next = nb::module_::import_("builtins").attr("next");
      return nb::cast<std::optional<std::string>>(next(batches_.get(), nb::none()));
    });
  }

 private:
  SharedPyObject batches_;
};

std::vector<float> floats_in(const nb::object& buffer) {
  const auto bytes = nb::cast<nb::bytes>(buffer);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::copy_n(bytes.c_str(), bytes.size(), reinterpret_cast<char*>(values.data()));
  return values;
}

class PythonSamples : public LibrarySamples {
 public:
  explicit PythonSamples(nb::handle blocks) : blocks_(blocks) {}

  std::vector<float> next_block() override {
    return in_python([&] {
      return floats_in(nb::module_::import_("builtins").attr("next")(blocks_.get(), nb::bytes("")));
    });
  }

 private:
  SharedPyObject blocks_;
};

class PythonLibraries : public Libraries {
 public:
  std::filesystem::path download_model(const std::string& name,
                                       const std::vector<std::string>& patterns) const override {
    return in_python([&] {
      return nb::cast<std::filesystem::path>(
          library_job("download_model")(text_of(name), patterns));
    });
  }

  std::shared_ptr<const LibraryTokenizer> open_tokenizer(const std::string& json) const override {
    return in_python(
        [&] { return std::make_shared<PythonTokenizer>(library_job("Tokenizer")(json)); });
  }

  std::unique_ptr<LibraryRows> open_parquet(
      const std::filesystem::path& file, const std::vector<std::string>& columns) const override {
    return in_python([&] {
      return std::make_unique<PythonBatches>(library_job("parquet_batches")(file, columns));
    });
  }

  std::string render_chat(const std::string& chat_template, const std::string& messages_json,
                          const std::string& variables_json,
                          bool add_generation_prompt) const override {
    return in_python([&] {
      return nb::cast<std::string>(library_job("render_chat")(
          chat_template, messages_json, variables_json, add_generation_prompt));
    });
  }

  std::unique_ptr<LibrarySamples> open_audio(const std::filesystem::path& file,
                                             int rate) const override {
    return in_python(
        [&] { return std::make_unique<PythonSamples>(library_job("audio_blocks")(file, rate)); });
  }

  std::vector<float> power_spectra(std::span<const float> frames, int length) const override {
    return in_python([&] {
      return floats_in(
          library_job("power_spectra")(nb::bytes(frames.data(), frames.size_bytes()), length));
    });
  }
};

}  // namespace

void bind_libraries(nb::module_& module) {
  static const PythonLibraries supplied;
  supply_libraries(supplied);
  module.def("render_chat", [](const std::string& chat_template, const std::string& messages_json,
                               const std::string& variables_json, bool add_generation_prompt) {
    return libraries().render_chat(chat_template, messages_json, variables_json,
                                   add_generation_prompt);
  });
}

}  // namespace tapeformer::python
