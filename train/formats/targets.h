#pragma once

// The Hugging Face model types, each described once. Import and export both read these.

#include "nn/config.h"
#include "train/io/json.h"

namespace tapeformer {

// Ties the keys of a config.json to the fields of a ModelConfig, in either direction.
class Fields {
 public:
  enum Direction { kRead, kWrite };
  using Names = std::vector<std::pair<std::string, Activation>>;

  Fields(Json& json, Direction direction) : json_(json), reading_(direction == kRead) {}

  bool reading() const { return reading_; }
  const Json& json() const { return json_; }

  // `fallback` is what transformers assumes where the key is missing or null.
  void size(const char* key, int64_t& field, std::optional<int64_t> fallback = {});
  void size(const char* key, std::optional<int64_t>& field, std::optional<int64_t> fallback = {});
  void number(const char* key, double& field, double fallback);
  void flag(const char* key, bool& field, bool fallback);
  void activation(const char* key, Activation& field, const char* fallback, const Names& names);
  // A setting of which the block supports only `value`. By default that is also its fallback.
  void constant(const char* key, const Json& value, const std::optional<Json>& fallback = {});
  // Keys that change nothing that is computed here, or are read in some other way.
  void write_only(const Json& keys);

 private:
  Json& json_;
  bool reading_;
};

// Where one parameter, or one part of it, is stored. "{}" stands for the layer's index.
struct TensorName {
  enum Form {
    kPlain,
    kTransposed,    // GPT-2's Conv1D
    kLessOne,       // Gemma's norms multiply by 1 + w
    kAfterTwoRows,  // OPT's positions
    kOneRow,
    kTimesRootWidth,  // T5 divides by sqrt(width) before a tied head
  };
  static constexpr int kWhole = -1;

  std::string ours, hugging_face, gguf;
  int part = kWhole;
  Form form = kPlain;
};

struct Target {
  const char* model_type;
  const char* model_class;
  const char* gguf_architecture;  // or null
  // Writes config.json from a resolved config, or reads it into a default one. What does not
  // survive that round trip, the target cannot express: there is no other list of constraints.
  void (*describe)(Fields& fields, ModelConfig& model);
  // A name that the model has no parameter for is passed over.
  std::vector<TensorName> (*tensors)(const ModelConfig& model, const Json& json);
};

// In order of preference.
const std::vector<Target>& targets();

}  // namespace tapeformer
