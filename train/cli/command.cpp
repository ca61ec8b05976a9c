#include "train/cli/command.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "train/config/config_file.h"
#include "train/models/resolve.h"

namespace tapeformer::cli {

std::vector<Option> Positionals::as_config(std::vector<Option> more) {
  more.insert(more.begin(), {{"CONFIG", &path, "A YAML file, or the name of a shipped one", true},
                             {"SET", &overrides, "Any number of key.path=value overrides"}});
  return more;
}

std::vector<Option> Positionals::as_model(std::vector<Option> more) {
  more.insert(more.begin(),
              {{"MODEL", &path, "A run folder, a checkpoint or a Hugging Face folder", true},
               {"SET", &overrides,
                "Overrides of train.device, train.threads, train.precision, or how data is read"}});
  return more;
}

Config load_sized_config(const Positionals& given) {
  return resolve_shape(load_config(given.path, given.overrides));
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_unless_closed(std::string_view text) try { print(text); } catch (const Error&) {
  if (errno != EPIPE && errno != EIO) throw;
}

Strings split_list(std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  Strings items;
  std::istringstream words(text);
  for (std::string word; words >> word;) items.push_back(word);
  return items;
}

}  // namespace tapeformer::cli
