// The rules of the project's layout.

#include <map>
#include <regex>
#include <set>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/io/files.h"
#include "train/io/text.h"
#include "train/lab/sweep_file.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

const fs::path& root() {
  static const fs::path folder = SOURCE_FOLDER;
  return folder;
}

// With their opening quote or bracket.
Strings includes_of(const fs::path& file) {
  Strings names;
  for (const std::string& line : split_lines(read_file(file))) {
    if (line.starts_with("#include "))
      names.push_back(line.substr(9, line.find_first_of("\">", 10) - 9));
  }
  return names;
}

TEST(Layout, IncludesPointOneWay) {
  const std::map<std::string, std::set<std::string>> allowed = {
      {"core", {"core"}},
      {"autograd", {"core", "autograd"}},
      {"optim", {"core", "autograd", "optim"}},
      {"nn", {"core", "autograd", "nn"}},
      {"train", {"core", "autograd", "optim", "nn", "train"}}};
  int seen = 0;
  for (const auto& [layer, below] : allowed) {
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(root() / layer)) {
      if (!file.is_regular_file()) continue;
      for (const std::string& name : includes_of(file)) {
        if (name[0] != '"' || name.ends_with(".pb.h")) continue;
        ++seen;
        EXPECT_TRUE(below.contains(name.substr(1, name.find('/') - 1))) << file << ": " << name;
        EXPECT_TRUE(layer == "core" || !name.starts_with("\"core/cpu/")) << file << ": " << name;
      }
    }
  }
  EXPECT_GT(seen, 100);
}

// Each part of train/ may include itself and those before it.
TEST(Layout, IncludesPointOneWayWithinTrain) {
  const Strings order = {"io",           "config",         "tokenizers", "data",  "tasks",
                         "formats",      "models",         "engine",     "runs",  "lab",
                         "tapeformer.h", "tapeformer.cpp", "cli",        "python"};
  const auto rank_of = [&](const fs::path& within) {
    return std::ranges::find(order, within.begin()->string()) - order.begin();
  };
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(root() / "train")) {
    if (!file.is_regular_file() || file.path().filename() == "CMakeLists.txt") continue;
    const auto own = rank_of(fs::relative(file, root() / "train"));
    ASSERT_LT(own, std::ssize(order)) << file << " is in none of the folders";
    for (const std::string& name : includes_of(file)) {
      if (!name.starts_with("\"train/")) continue;
      EXPECT_LE(rank_of(name.substr(7)), own) << file << ": " << name;
    }
  }
}

TEST(Layout, PublicHeadersShowOnlyEachOtherAndTheStandardLibrary) {
  const Strings headers = split_lines(read_file(PUBLIC_HEADER_LIST));
  EXPECT_GT(headers.size(), 10U);
  for (const std::string& header : headers) {
    for (const std::string& name : includes_of(header)) {
      if (name[0] == '"') {
        EXPECT_THAT(headers, ::testing::Contains((root() / name.substr(1)).string())) << header;
      } else {
        EXPECT_EQ(name.find_first_of("./"), std::string::npos) << header << ": " << name;
      }
    }
  }
}

TEST(Layout, ObjectivesWithABaseUseOnlyPublicHeaders) {
  const Strings headers = split_lines(read_file(PUBLIC_HEADER_LIST));
  for (const char* file : {"dpo.cpp", "distill.cpp", "grpo.cpp"}) {
    for (const std::string& name : includes_of(root() / "train/tasks" / file)) {
      if (name[0] != '"') continue;
      EXPECT_THAT(headers, ::testing::Contains((root() / name.substr(1)).string())) << file;
    }
  }
}

// The linker silently merges the inline members of two types of one name, such as their
// destructors.
TEST(Layout, NoTwoHeadersDefineATypeOfTheSameName) {
  const std::regex definition(R"((?:struct|class) (\w+) (?:: .*)?\{.*)");
  std::map<std::string, fs::path> homes;
  for (const char* layer : {"autograd", "optim", "nn", "train"}) {
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(root() / layer)) {
      if (file.path().extension() != ".h") continue;
      for (const std::string& line : split_lines(read_file(file))) {
        std::smatch match;
        if (!std::regex_match(line, match, definition)) continue;
        EXPECT_EQ(homes.try_emplace(match[1], file).first->second, file.path()) << line;
      }
    }
  }
  EXPECT_GT(homes.size(), 100U);
}

TEST(Layout, TheConfigReferenceIsCurrent) {
  EXPECT_EQ(read_file(root() / "docs/config.md"), config_reference())
      << "run: build/tapeformer keys > docs/config.md";
}

TEST(Layout, EveryShippedConfigLoads) {
  int seen = 0;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(root() / "configs")) {
    if (file.path().extension() != ".yaml") continue;
    ++seen;
    const bool is_sweep = read_settings(file).front().key == "base";
    const std::vector<SweepCell> cells =
        is_sweep ? read_sweep(file, {}).cells : std::vector<SweepCell>{{"", {}, load_config(file)}};
    for (const SweepCell& cell : cells) {
      EXPECT_NO_THROW(task_kind(cell.config)) << file;
    }
  }
  EXPECT_GT(seen, 15);
}

}  // namespace
}  // namespace tapeformer
