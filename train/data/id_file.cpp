#include "train/data/id_file.h"

#include <algorithm>

#include "core/check.h"
#include "train/io/signatures.h"

namespace tapeformer {
namespace {

// llm.c's header is 256 32-bit numbers. The first three are a magic number, a version and the count
// of ids. Returns the width of those ids, or 0 if there is no such header.
constexpr int64_t kLlmcHeaderBytes = 1024;
int64_t llmc_width(std::string_view start) {
  if (std::ssize(start) < kLlmcHeaderBytes) return 0;
  const auto magic = number_from_bytes<int32_t>(start);
  return magic == 20240520 ? 2 : magic == 20240801 ? 4 : 0;
}

// Read in 16 bits, wider ids show as a column of low halves and columns that are all or nearly 0.
int64_t width_by_contents(std::string_view start) {
  if (start.size() < 64) return 2;  // too few to tell
  std::array<uint16_t, 4> largest{};
  for (size_t i = 0; i + 1 < start.size(); i += 2) {
    uint16_t& column = largest[i / 2 % 4];
    column = std::max(column, number_from_bytes<uint16_t>(start.substr(i)));
  }
  // An upper half above 0 means a vocabulary past 65,536, and so large lower halves.
  const auto are_halves = [](uint16_t low, uint16_t high) {
    return high == 0 ? low > 0 : high < 32 && low >= 4096;
  };
  if (largest[2] == 0 && largest[3] == 0 && are_halves(largest[0], largest[1])) return 8;
  return are_halves(std::max(largest[0], largest[2]), std::max(largest[1], largest[3])) ? 4 : 2;
}

}  // namespace

PackedIds open_id_file(DataFile& file, bool keep_open) {
  const std::string name = file.path.string();
  StoredBytes bytes = StoredBytes::in_file(file.path, keep_open);
  const std::string start = bytes.read(0, std::min<int64_t>(bytes.size(), 1 << 16));
  int64_t width = llmc_width(start);
  if (width != 0) {
    bytes = bytes.part(kLlmcHeaderBytes, bytes.size() - kLlmcHeaderBytes);
    const int64_t count = number_from_bytes<uint32_t>(start.substr(8, 4));
    if (count * width != bytes.size()) {
      refuse("{}: its llm.c header promises {} ids, but it holds {}. Fetch or write it again", name,
             count, bytes.size() / width);
    }
    file.remark = " after llm.c's header";
  } else if (file.format != "ids") {
    width = std::stoi(file.format.substr(3)) / 8;
  } else if (const std::optional<BinaryFormat> binary = binary_format_of(start)) {
    binary->refuse_file(name);
  } else {
    width = width_by_contents(start);
  }
  if (bytes.size() % width != 0) {
    refuse("{} has {} bytes, so it is not a whole file of {}-bit ids", name,
           width == 2 ? "an odd number of" : std::to_string(bytes.size()), 8 * width);
  }
  file.format = fmt::format("{}-bit ids", 8 * width);
  return {bytes, width};
}

}  // namespace tapeformer
