#pragma once

#include "train/data/dataset.h"

namespace tapeformer {

class Source;

// A range of a source's units.
struct Split {
  std::string name;  // for messages, such as "the validation split of input.txt"
  std::shared_ptr<const Source> source;
  int64_t begin = 0, end = 0;
};

// Data files, seen as a row of units: characters of running text, tokens, or pairs.
class Source {
 public:
  // What one pass over the files finds.
  struct Survey {
    int64_t units = 0, bytes = 0;
    uint32_t fingerprint = 0;  // of the contents, and not of the files' names or encoding
    std::string alphabet;      // each character once
    int64_t id_bound = 0;      // in token files: the largest id, plus 1

    std::string json() const;
    static Survey from_json(std::string_view json);
  };

  virtual ~Source() = default;

  const Survey& survey() const { return survey_; }
  // A BPE of up to `size` tokens, learnt from the units before `end`.
  virtual Tokenizer learn_bpe(int64_t end, int64_t size) const = 0;
  virtual std::unique_ptr<Dataset> dataset(const Split& split, const Objective& objective,
                                           Need need) const = 0;

 protected:
  Survey survey_;
};

// `paths` are as the config gives them, and `files` what they stand for.
std::shared_ptr<Source> open_text(const Paths& paths, const Paths& files, const DataConfig& config);
std::shared_ptr<Source> open_token_files(const Paths& paths, const Paths& files,
                                         const DataConfig& config);
std::shared_ptr<Source> open_pairs(const Paths& paths, const Paths& files,
                                   const DataConfig& config);

}  // namespace tapeformer
