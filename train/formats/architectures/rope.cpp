// RoPE's settings. transformers 4 has rope_theta and rope_scaling. Version 5 reads those too, but
// writes rope_parameters, which holds both, by kind of layer where there are kinds.

#include "train/formats/architectures/fields.h"

namespace tapeformer {
namespace {

void describe_llama3_scaling(ConfigFields& f, std::vector<double>& scaling) {
  scaling.resize(4);
  auto context = static_cast<int64_t>(scaling[3]);
  f.number("factor", scaling[0], 8);
  f.number("low_freq_factor", scaling[1], 1);
  f.number("high_freq_factor", scaling[2], 4);
  f.size("original_max_position_embeddings", context);
  scaling[3] = static_cast<double>(context);
}

// One object of settings, which may leave the base as it is.
void read_rope_object(KnownKeys keys, double& base, const RopeFields& more) {
  std::vector<double>* const scaling = more.scaling;
  ConfigFields fields(keys);
  fields.number("rope_theta", base, base);
  std::vector<Json> types = {"default"};
  if (scaling != nullptr) types.emplace_back("llama3");
  keys.only("rope_type", types);
  keys.only("type", types);  // its older name
  if (more.fraction != nullptr) {
    fields.number("partial_rotary_factor", *more.fraction, *more.fraction);
  } else {
    keys.only("partial_rotary_factor", {1});
  }
  const Json& type = keys.use(keys.use("rope_type").is_null() ? "type" : "rope_type");
  if (scaling != nullptr && type == "llama3") describe_llama3_scaling(fields, *scaling);
  keys.harmless({"factor", "original_max_position_embeddings"});  // where there is no scaling
  keys.refuse_others();
}

}  // namespace

void describe_rope(ConfigFields& f, double& base, double fallback, const RopeFields& more) {
  const RopeLayers layers = more.layers;
  std::vector<double>* const scaling = more.scaling;
  f.number(more.base_key, base, fallback);
  if (more.fraction == nullptr) f.constant("partial_rotary_factor", 1.0);
  if (!f.reading()) {
    Json json;
    if (scaling != nullptr && !scaling->empty()) {
      json["rope_type"] = "llama3";
      ConfigFields fields(json);
      describe_llama3_scaling(fields, *scaling);
    }
    return f.write_only({{"rope_scaling", json}});
  }
  KnownKeys& keys = f.keys();
  const Json &older = keys.use("rope_scaling"), &newer = keys.use("rope_parameters");
  if (layers != RopeLayers::kAll) {
    KnownKeys kinds = keys.within("rope_parameters", newer);
    const char* kind = layers == RopeLayers::kLocal ? "sliding_attention" : "full_attention";
    read_rope_object(kinds.within(kind, kinds.use(kind)), base, more);
    kinds.harmless({"sliding_attention", "full_attention"});
    kinds.refuse_others();
  } else if (older.empty()) {
    read_rope_object(keys.within("rope_parameters", newer), base, more);
  }
  if (layers != RopeLayers::kLocal)
    read_rope_object(keys.within("rope_scaling", older), base, more);
  if (scaling != nullptr && !scaling->empty())
    keys.only("original_max_position_embeddings", {scaling->back()});
  keys.harmless({"original_max_position_embeddings"});
}

}  // namespace tapeformer
