#pragma once

// A published architecture: a Hugging Face model type, and llama.cpp's version of it. Each has one
// file in this folder, which import and export both read.

#include <functional>

#include "autograd/ops.h"
#include "train/formats/architectures/fields.h"
#include "train/formats/safetensors.h"

namespace tapeformer {

// How a tensor in a Hugging Face file differs from our parameter. By default, not at all.
struct StoredForm {
  Shape (*shape)(const Shape& ours) = [](const Shape& ours) { return ours; };
  std::function<Var(const Var&)> write = [](const Var& ours) { return ours; };
  std::function<Var(const Var&)> read = [](const Var& stored) { return stored; };
  // Whether it only puts a layer's outputs in another order, as it then does those of the layer's
  // bias and of its LoRA adapter.
  bool reorders_outputs = false;
};

// A table of positions that starts with two rows which no token reads.
StoredForm after_two_rows();

// Where one parameter, or one part of it, is stored. "{}" stands for the layer's index.
struct TensorName {
  static constexpr int kWhole = -1;

  std::string ours, hugging_face, gguf;
  int part = kWhole;
  StoredForm form;
  bool is_stored = true;  // if not, it has no effect, and an import leaves it at zero
};
using TensorNames = std::vector<TensorName>;

// Lists the tensors of layers, by their names within one block.
class Listing {
 public:
  Listing& in(const std::string& ours, const std::string& theirs, const std::string& gguf = "") {
    prefix_ = {ours, theirs, gguf};
    return *this;
  }
  Listing& in_blocks(const std::string& stack, const std::string& theirs) {
    return in(stack + ".blocks.{}.", theirs + ".{}.", "blk.{}.");
  }
  // A layer's weight and its bias.
  Listing& add(const std::string& ours, const std::string& theirs, const std::string& gguf = "",
               int part = TensorName::kWhole, const StoredForm& form = {}) {
    for (const std::string suffix : {".weight", ".bias"}) {
      names.push_back({fmt::format("{}{}{}", prefix_.ours, ours, suffix),
                       fmt::format("{}{}{}", prefix_.hugging_face, theirs, suffix),
                       fmt::format("{}{}{}", prefix_.gguf, gguf, suffix), part,
                       suffix == ".weight" || form.reorders_outputs ? form : StoredForm()});
    }
    return *this;
  }
  // The parts of a packed projection.
  Listing& add_parts(const std::string& ours, const std::string& parent,
                     const std::vector<std::string>& theirs,
                     const std::vector<std::string>& gguf = {"", "", ""}) {
    for (int part = 0; part < std::ssize(theirs); ++part)
      add(ours, parent + theirs[part], gguf[part], part);
    return *this;
  }

  TensorNames names;

 private:
  TensorName prefix_;
};

// What llama.cpp's graph for an architecture fixes or lacks.
struct GgufForm {
  const char* name;
  Activation activation;
  bool derives_head_size = false;   // it takes the head size to be width / heads
  bool rotates_neighbours = false;  // RoPE pairs the columns (2i, 2i + 1), not (i, i + size / 2)
  bool needs_own_head = false;      // it has no form with tied embeddings
  bool has_windows = false;
  // Ollama has code of its own for some types, which splits text in one way whatever the file says.
  // This is llama.cpp's name for that way.
  const char* ollama_splitting = nullptr;
};

struct Architecture {
  const char* model_type;
  const char* model_class;
  // Writes config.json from a resolved config, or reads it into a default one. The architecture can
  // express just what survives that round trip, so there is no other list of its constraints.
  void (*describe)(ConfigFields& fields, ModelConfig& model);
  // A name that the model has no parameter for is passed over.
  TensorNames (*tensors)(const ModelConfig& model, const Json& json);
  std::optional<GgufForm> gguf;
  // Tensors that transformers stores and we compute, such as a table of sinusoids.
  std::vector<LazyTensor> (*fixed_tensors)(const ModelConfig& model) = nullptr;
  // Whether transformers refuses a width that the number of heads does not divide.
  bool heads_divide_width = false;
  // How the names of its other classes start, as "Bert" does BertForSequenceClassification and the
  // bare BertModel. Null if we use only its head of tokens.
  const char* class_stem = nullptr;
  // Whether a language model with a tied head is stored as a bare model, as the published GPT-2 is.
  // mlx-lm reads no other form of that type.
  bool is_stored_bare = false;
  // The token that it takes for padding when it counts positions, if it does so.
  std::optional<int32_t> padding_id;
};

// In order of preference, where several can hold one model.
const std::vector<Architecture>& architectures();

// What related architectures share. Each is in the file that its name starts with.
void gpt2_describe_shared(ConfigFields& f, ModelConfig& m);
TensorNames gpt2_tensors_with(const std::string& token_table, const std::string& position_table);
void bert_describe_shared(ConfigFields& f, ModelConfig& m);
void bert_list_body(Listing& list, const std::string& prefix, const StoredForm& positions = {});
void roberta_describe_shared(ConfigFields& f, ModelConfig& m);
void roberta_list_heads(Listing& list, const ModelConfig& model);
Architecture roberta_architecture();
void pegasus_describe(ConfigFields& f, ModelConfig& m);
void pegasus_list_stack(Listing& list, const std::string& stack);
Architecture pegasus_architecture();
struct LlamaDefaults {  // transformers', for the keys that a config.json leaves out
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  double norm_eps = 1e-6;
  bool tied = false;
  std::optional<int64_t> head_size;
  bool has_local_layers = false;  // if so, it describes layer_types itself
};
void llama_describe_shared(ConfigFields& f, ModelConfig& m, const LlamaDefaults& defaults);
TensorNames llama_tensors(const ModelConfig& model, const Json& json);
void qwen2_describe_windows(ConfigFields& f, ModelConfig& m);

}  // namespace tapeformer
