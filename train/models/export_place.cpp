#include "train/models/export_place.h"

#include <algorithm>
#include <deque>
#include <set>

#include "train/formats/checkpoint.h"
#include "train/formats/peft.h"
#include "train/io/files.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Whether both exist and are one file or folder, through any links.
bool is_same_entry(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

// None if it is not a folder that can be read.
Paths entries_of(const fs::path& folder) {
  std::error_code unreadable;
  return {fs::directory_iterator(folder, unreadable), fs::directory_iterator()};
}

// A link to a folder is followed, so that the files are staged on the disk that they end on.
fs::path resolved_place(const fs::path& out, bool is_folder) {
  if (out.empty()) refuse("--out cannot be empty");
  fs::path place = fs::absolute(out);
  if (!place.has_filename()) place = place.parent_path();
  std::error_code error;
  place = is_folder ? fs::weakly_canonical(place, error)
                    : fs::weakly_canonical(place.parent_path(), error) / place.filename();
  if (error) refuse("cannot write {}: {}", out.string(), error.message());
  return place.has_filename() ? place : place.parent_path();
}

// Where the base model may be, if `folder` holds an adapter or a run with LoRA.
Paths bases_of(const fs::path& folder) try {
  if (fs::exists(folder / kPeftSettings)) {
    const fs::path base = PeftAdapter(folder, {"*"}).base();
    return {base, folder.parent_path() / base};  // PEFT starts from wherever it is run
  }
  for (const char* name : {"best.ckpt", "last.ckpt"}) {
    if (fs::exists(folder / "frozen.weights") && fs::exists(folder / name))
      return CheckpointReader(folder / name).header().config.init_from;
  }
  return {};
} catch (const std::runtime_error&) {  // what cannot be read has no base to lose
  return {};
}

// A model's folder may be made of links to the files of another.
bool would_change(const Paths& replaced, const fs::path& model) {
  Paths parts = entries_of(model);
  parts.push_back(model);
  return std::ranges::find_first_of(parts, replaced, is_same_entry) != parts.end();
}

void check_spares_source(const fs::path& out, const Paths& replaced, const StoredModel& source) {
  const auto keep = [&](bool is_hit, const fs::path& path, const char* what) {
    if (is_hit)
      refuse("--out {} would replace {}, {}. Choose another", out.string(), path.string(), what);
  };
  for (const fs::path& model : source.read_from)
    keep(would_change(replaced, model), model, "which this model is read from");
  for (const fs::path& start : source.config.init_from) {
    Paths models = bases_of(start);
    models.push_back(start);
    for (const fs::path& model : models)
      keep(would_change(replaced, model), model, "the base that this model was trained from");
  }
  const DataConfig& data = source.config.data;
  for (const Paths& paths : {data.path, data.validation_path, Paths{data.tokenizer}}) {
    for (const fs::path& path : paths) {
      const auto is_it = [&](const fs::path& file) { return is_same_entry(file, path); };
      keep(std::ranges::any_of(replaced, is_it), path, "which this model's run reads");
    }
  }
}

// An adapter is of no use without the very weights that it was trained on. A base has no list of
// its adapters, so we look for them in and under `folders`, the nearest first.
void check_spares_adapters(const fs::path& out, const Paths& replaced, const Paths& folders) {
  constexpr size_t kMostEntries = 50'000;
  std::deque<fs::path> waiting(folders.begin(), folders.end());
  for (size_t seen = 0; !waiting.empty(); waiting.pop_front()) {
    const fs::path& folder = waiting.front();
    for (const fs::path& base : bases_of(folder)) {
      if (!would_change(replaced, base)) continue;
      refuse("--out {} is the base model of the LoRA adapter in {}. Choose another, or delete that",
             out.string(), folder.string());
    }
    for (const fs::path& entry : seen < kMostEntries ? entries_of(folder) : Paths()) {
      std::error_code unreadable;
      ++seen;
      if (!entry.filename().native().starts_with('.') && fs::is_directory(entry, unreadable))
        waiting.push_back(entry);
    }
  }
}

}  // namespace

ExportPlace::ExportPlace(const Exporter& exporter, const fs::path& out, const StoredModel& source)
    : is_folder_(exporter.is_folder),
      place_(resolved_place(out, is_folder_)),
      staging_(place_.string() + ".partial-export"),
      replaced_(exporter.files(place_)) {
  exporter.check_is_earlier_export(place_);
  Paths at_risk = replaced_;
  at_risk.push_back(staging_);
  check_spares_source(out, at_risk, source);
  if (fs::exists(place_ / "config.json")) {  // a whole model, which may be an adapter's base
    std::set folders = {place_.parent_path(), fs::current_path()};
    for (const fs::path& model : source.read_from)
      folders.insert((fs::is_directory(model) ? model : model.parent_path()).parent_path());
    check_spares_adapters(out, at_risk, {folders.begin(), folders.end()});
  }
  std::error_code error;
  fs::remove_all(staging_, error);
  fs::create_directories(staging_, error);
  if (error) refuse("cannot write {}: {}", out.string(), error.message());
}

ExportPlace::~ExportPlace() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

fs::path ExportPlace::staged() const {
  return is_folder_ ? staging_ : staging_ / place_.filename();
}

void ExportPlace::commit() const {
  const fs::path folder = is_folder_ ? place_ : place_.parent_path();
  fs::create_directories(folder);
  for (const fs::path& old : replaced_) {
    // A file is replaced by its new version in one step.
    if (!fs::is_regular_file(staging_ / old.filename())) fs::remove_all(old);
  }
  for (const fs::path& file : entries_of(staging_)) fs::rename(file, folder / file.filename());
}

}  // namespace tapeformer
