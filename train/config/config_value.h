#pragma once

// How one config value is read from text and written back.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tapeformer {

// What starts the name of a model on Hugging Face's hub, as in hf:openai-community/gpt2.
constexpr std::string_view kHubPrefix = "hf:";
// Likewise for data that the program makes itself.
constexpr std::string_view kToyPrefix = "toy:";

// A value as it was written: nothing, a scalar, or a list. `items` are its scalars.
struct RawValue {
  std::vector<std::string> items;
  bool is_list = false;
  std::filesystem::path folder;    // what a relative path starts from
  std::vector<RawValue> elements;  // of a list. Only a sweep's grid may have lists or nulls here

  bool is_null() const { return items.empty() && !is_list; }
};

// One assignment, from a file or the command line.
struct Setting {
  std::string key;  // dotted
  RawValue value;
  std::string origin;
};
using Settings = std::vector<Setting>;

template <typename T>
struct Codec {
  std::string accepts;                     // in words, for errors and the reference
  std::function<T(const RawValue&)> read;  // throws an InputError with the cause
  std::function<std::string(const T&)> write;
  bool is_text = false;  // such as a path, which the command line gives as typed, and not as YAML
};

// The one item of a scalar.
const std::string& scalar_of(const RawValue& value, std::string_view accepts);

Codec<int64_t> integer(int64_t least, int64_t most);

enum class Ends { kClosed, kOpenBelow, kOpenAbove };
Codec<double> number(double least, double most, Ends ends = Ends::kClosed);

Codec<bool> boolean();
Codec<std::string> text();
Codec<std::string> keyword();         // made lower case, with _ for all but letters and digits
Codec<std::filesystem::path> path();  // made absolute, unless it starts with one of those prefixes
// The index of one of `names`.
Codec<int> choice_index(const std::vector<std::string>& names);

// A double in YAML that every parser reads as a number: 1.0e-3, where PyYAML takes 1e-3 for text.
std::string yaml_number(double value);

// " Did you mean 'x'?" if one of `candidates` is close to `word`, and otherwise nothing.
std::string suggestion(const std::string& word, const std::vector<std::string>& candidates);

}  // namespace tapeformer
