#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/lab/plot/tables.h"

namespace tapeformer {

// One HTML file that needs no network. Every string given to it is text, and never markup.
class Page {
 public:
  explicit Page(std::string title) : title_(std::move(title)) {}

  void heading(const std::string& text);
  void paragraph(const std::string& text);
  void list(const std::vector<std::string>& items);
  // `shades`, if given, has a share from 0 to 1 for each cell to colour it by, or NaN. A table
  // that is too wide scrolls, and `from_end` starts it at its last column.
  void table(const Table& table, const std::vector<std::vector<double>>& shades = {},
             bool from_end = false);
  // Figures that follow each other stand side by side where there is room. Each can be saved.
  void figure(const std::string& name, const std::string& svg);
  // A part that folds away.
  void begin_fold(const std::string& summary, bool open);
  void end_fold();

  std::string html() const;
  // The title and the lists, which hold the findings, for a terminal.
  std::string text() const { return title_ + listed_; }
  // Throws an InputError if the file exists and is not one of these pages, as `save` does.
  static void check_replaceable(const std::filesystem::path& file);
  void save(const std::filesystem::path& file) const;
  // Writes the figures outside any fold as <name>.svg. `option` is the one that chose the folder.
  void save_figures(const std::filesystem::path& folder, std::string_view option = "--out") const;
  // Removes those that were saved from the page in `file`, unless they were changed or renamed.
  static void remove_figures(const std::filesystem::path& file,
                             const std::filesystem::path& folder);

 private:
  std::string title_, body_, listed_;
  std::vector<std::pair<std::string, std::string>> figures_;
  bool in_fold_ = false;
};

}  // namespace tapeformer
