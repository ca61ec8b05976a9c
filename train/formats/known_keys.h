#pragma once

// An import accounts for every key and tensor that it meets. Each is used, or is known to be
// harmless, or the user vouches for it. Any other might change the model's answers, and is refused.

#include <set>

#include "train/io/json.h"

namespace tapeformer {

// Names of keys or tensors, in which * stands for any text.
using NamePatterns = std::vector<std::string>;
bool matches_any(const NamePatterns& patterns, const std::string& name);

// Throws an InputError that lists those of `names` that are not in `vouched`, the user's
// init_ignore. `kind` is "key" or "tensor".
void refuse_unknown(const std::string& file, std::string_view kind, std::vector<std::string> names,
                    const NamePatterns& vouched);

// Reads one JSON object of settings, and remembers which of its keys are accounted for:
//
//   KnownKeys keys(json, "adapter_config.json", vouched);
//   const Json& rank = keys.use("r");
//   keys.harmless({"lora_dropout", "*_version"});
//   keys.only("use_dora", {false});
//   keys.refuse_others();
//
// A key whose value is null counts as absent.
class KnownKeys {
 public:
  // `file` stands for the object in errors. Null is taken for an empty object.
  KnownKeys(Json object, std::string file, NamePatterns vouched);

  // For an object within this one, which is the value of `key`.
  KnownKeys within(const std::string& key, Json object) const {
    return {std::move(object), file_ + ": " + key, vouched_};
  }
  const std::string& file() const { return file_; }

  // The value of a key that the caller acts on, or null.
  const Json& use(const std::string& key);
  // A setting that the caller follows, unless init_ignore names it in full.
  void optional(const std::string& key);
  // Keys that change no answer, or that the model's own library ignores.
  void harmless(const NamePatterns& keys);
  // A setting of which we have only these values. Any other is refused, with `remedy` if given.
  void only(const std::string& key, const std::vector<Json>& values, std::string_view remedy = "");
  // Refuses a key's value, unless the user vouches for that key.
  void unsupported(const std::string& key, std::string_view remedy = "");
  // Call this last. Returns the object without the keys that passed only by being vouched for.
  Json refuse_others() const;

 private:
  void waive_or_refuse(const std::string& key, std::string_view choices, std::string_view remedy);

  Json object_;
  std::string file_;
  NamePatterns vouched_;
  std::set<std::string> known_, waived_;
};

}  // namespace tapeformer
