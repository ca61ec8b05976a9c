#include "train/data/tokens.h"

#include <algorithm>

namespace tapeformer {

void Tokens::pack(const Ids& ids, int64_t width, std::string& bytes) {
  if (width == 4) {
    bytes += bytes_of(std::span(ids));
  } else {
    const std::vector<uint16_t> narrow(ids.begin(), ids.end());
    bytes += bytes_of(std::span(narrow));
  }
}

void Tokens::append(const SharedBytes& packed) {
  ends_.push_back(size() + std::ssize(packed.view) / width_);
  parts_.push_back(packed);
}

Ids Tokens::read(int64_t begin, int64_t end) const {
  Ids ids(end - begin);
  size_t part = std::ranges::upper_bound(ends_, begin) - ends_.begin();
  for (int64_t i = begin; i < end; ++i) {
    while (i == ends_[part]) ++part;
    const char* id = parts_[part].view.data() + (i - (part == 0 ? 0 : ends_[part - 1])) * width_;
    ids[i - begin] =
        width_ == 4 ? number_from_bytes<int32_t>({id, 4}) : number_from_bytes<uint16_t>({id, 2});
  }
  return ids;
}

}  // namespace tapeformer
