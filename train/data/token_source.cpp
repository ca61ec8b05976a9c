// nanoGPT's .bin files: 16-bit ids and nothing else. They are read where they lie.

#include <algorithm>

#include "core/check.h"
#include "train/data/cache.h"
#include "train/data/source.h"

namespace tapeformer {
namespace {

constexpr int64_t kIdBytes = sizeof(uint16_t);

class TokenSource : public RunningText {
 public:
  TokenSource(const Paths& paths, const Paths& files, const DataConfig& config)
      : name_(paths.front()) {
    const DataCache cache(paths, files, config);
    for (const std::filesystem::path& file : files) {
      if (files_.emplace_back(map_file(file)).view.size() % kIdBytes == 0) continue;
      refuse("{} has an odd number of bytes, so it is not a whole file of 16-bit ids",
             file.string());
    }
    survey_ = Survey::from_json(
        cache.get("ids", [&](const DataCache::Write& write) { write(take_survey().json()); }).view);
  }

  Tokenizer learn_bpe(int64_t /*end*/, int64_t /*size*/) const override {
    refuse(
        "{} holds ids, and no text to learn a BPE from. Set data.tokenizer to the tokenizer.json "
        "that made it, or leave that key out to work from ids",
        name_);
  }

  Tokens tokens(const Split& split, const Tokenizer& tokenizer,
                const Ids& /*between*/) const override {
    if (survey_.id_bound > tokenizer.size()) {
      refuse(
          "{} has the id {}, but the tokenizer has {} tokens. Set data.tokenizer to the "
          "tokenizer.json that made it",
          name_, survey_.id_bound - 1, tokenizer.size());
    }
    Tokens tokens(kIdBytes);
    int64_t passed = 0;
    for (const SharedBytes& file : files_) {
      const auto byte_of = [&](int64_t unit) {
        return std::clamp<int64_t>(unit * kIdBytes - passed, 0, std::ssize(file.view));
      };
      tokens.append(
          {file.owner, file.view.substr(0, byte_of(split.end)).substr(byte_of(split.begin))});
      passed += std::ssize(file.view);
    }
    return tokens;
  }

 private:
  Survey take_survey() const {
    Survey survey;
    for (const SharedBytes& file : files_) {
      const std::span ids(reinterpret_cast<const uint16_t*>(file.view.data()),
                          file.view.size() / kIdBytes);
      if (ids.empty()) continue;
      survey.units += std::ssize(ids);
      survey.fingerprint = checksum(file.view, survey.fingerprint);
      survey.id_bound = std::max<int64_t>(survey.id_bound, std::ranges::max(ids) + 1);
    }
    return survey;
  }

  std::string name_;
  std::vector<SharedBytes> files_;
};

}  // namespace

std::shared_ptr<Source> open_token_files(const Paths& paths, const Paths& files,
                                         const DataConfig& config) {
  return std::make_shared<TokenSource>(paths, files, config);
}

}  // namespace tapeformer
