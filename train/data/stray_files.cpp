#include "train/data/stray_files.h"

#include <algorithm>

#include "train/data/documents.h"
#include "train/io/progress.h"
#include "train/io/signatures.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

enum class Contents { kText, kRows, kIds, kUnreadable, kPaperwork };

struct FolderFile {
  DataFile file;
  Contents contents = Contents::kText;
  std::optional<BinaryFormat> binary;  // of one that is unreadable
};

// What comes with a published data set, and describes it.
bool is_paperwork(const fs::path& path) {
  const std::string name = case_folded(path.filename().string());
  const std::string stem = name.substr(0, name.find('.'));
  for (const char* usual : {"readme", "license", "licence", "copying", "notice", "citation",
                            "dataset_info", "dataset_infos", "dataset_dict", "dataset-metadata"}) {
    if (stem == usual) return true;
  }
  return false;
}

FolderFile look_at(const fs::path& path, const DataConfig& config) {
  check_for_stop();
  if (const std::optional<BinaryFormat> binary = unreadable_format_of(path, config))
    return {{path}, Contents::kUnreadable, binary};
  const DataFile file = identify({path}, config).front();
  if (is_paperwork(path)) return {file, Contents::kPaperwork};
  return {file, file.holds_ids()    ? Contents::kIds
                : file.holds_rows() ? Contents::kRows
                                    : Contents::kText};
}

}  // namespace

Paths take_stray_files(const fs::path& folder, Paths& files, const DataConfig& config,
                       bool for_running_text) {
  DataConfig reading = config;
  if (!for_running_text) reading.text_field.clear();  // which would make rows of every file
  std::vector<FolderFile> found;
  std::map<Contents, int64_t> count;
  std::map<Contents, uintmax_t> bytes;
  for (const fs::path& path : files) {
    const Contents contents = found.emplace_back(look_at(path, reading)).contents;
    ++count[contents];
    bytes[contents] += fs::file_size(path);
  }
  const int64_t of_data = count[Contents::kText] + count[Contents::kRows] + count[Contents::kIds];
  if (count[Contents::kUnreadable] > of_data) {
    const FolderFile& first =
        *std::ranges::find(found, Contents::kUnreadable, &FolderFile::contents);
    refuse("{}. Most of the files in {} are not read. To use the others, set data.include",
           first.binary->refusal(first.file.path.string()), folder.string());
  }

  const bool is_of_texts = 2 * count[Contents::kText] > of_data;
  const auto is_stray = [&](const FolderFile& entry) {
    switch (entry.contents) {
      case Contents::kUnreadable:
        return true;
      case Contents::kPaperwork:  // among texts, it is one more
        return of_data > 0 && !(for_running_text && is_of_texts && !entry.file.holds_rows());
      case Contents::kText:  // such as the script that made the tables
        return !for_running_text && bytes[Contents::kText] < bytes[Contents::kRows];
      case Contents::kRows:  // such as package.json
        return for_running_text && is_of_texts && !has_text_column(entry.file, config);
      case Contents::kIds:  // any file may be called .bin, but token files come with few others
        return 5 * count[Contents::kIds] < of_data;
    }
    return false;
  };
  Paths strays;
  files.clear();
  for (const FolderFile& entry : found)
    (is_stray(entry) ? strays : files).push_back(entry.file.path);
  return strays;
}

}  // namespace tapeformer
