#include "train/data/tokens.h"

#include <algorithm>
#include <cstring>

namespace tapeformer {

void Tokens::pack(const Ids& ids, int64_t width, std::string& bytes) {
  if (width == 4) {
    bytes += bytes_of(std::span(ids));
  } else {
    const std::vector<uint16_t> narrow(ids.begin(), ids.end());
    bytes += bytes_of(std::span(narrow));
  }
}

void PackedIds::read(int64_t begin, int64_t end, Ids& ids) const {
  const std::string packed = bytes.read(begin * width, (end - begin) * width);
  ids.resize(ids.size() + (end - begin));
  const auto unpack = [&](auto id) {
    int32_t* out = ids.data() + ids.size() - (end - begin);
    for (size_t at = 0; at < packed.size(); at += sizeof id) {
      std::memcpy(&id, packed.data() + at, sizeof id);
      *out++ = static_cast<int32_t>(std::min<uint64_t>(id, INT32_MAX));
    }
  };
  if (width == 2) unpack(uint16_t{});
  if (width == 4) unpack(uint32_t{});
  if (width == 8) unpack(uint64_t{});
}

void Tokens::append(const PackedIds& part) {
  if (part.size() == 0) return;
  ends_.push_back(size() + part.size());
  parts_.push_back(part);
}

Ids Tokens::read(int64_t begin, int64_t end) const {
  Ids ids;
  for (size_t part = std::ranges::upper_bound(ends_, begin) - ends_.begin(); begin < end; ++part) {
    const int64_t first = ends_[part] - parts_[part].size();
    parts_[part].read(begin - first, std::min(end, ends_[part]) - first, ids);
    begin = ends_[part];
  }
  return ids;
}

}  // namespace tapeformer
