#pragma once

// The one step that gives each column of a file its role, such as "text" or "label". A run takes it
// on its training files and stores the result with its model, by which every later file is read.

#include <functional>

#include "train/config/config.h"

namespace tapeformer {

using Names = std::vector<std::string>;

// A role that an objective wants filled in each row, and how to find its column.
struct Column {
  enum Need {
    kRequired,
    kRequiredOrLast,  // with no usual name, the only column left will do, unless it is an id or
                      // date
    kAsTrained,       // optional in training. Later files have it just if training did
    kOptional,
  };

  std::string role;  // its name in a Row, and in messages
  std::string key;   // of the config, which can name the column
  Names named;       // that key's value: columns to join, or "none" to leave the role empty
  // The names to look for otherwise, in lists of falling preference. Two columns from one list are
  // refused, as either could be meant.
  std::vector<Names> usual;
  Need need = kRequired;
  // More names, which count only if the first role's column is called query, question or the like.
  Names after_question;
  // Whether it takes all the columns of its names, as in negative_1 and negative_2, as one list.
  bool gathers = false;
  // Whether its values repeat, as classes do. That can tell it from other columns that are left.
  bool repeats = false;
  // Whether it may be several columns of 0 and 1, which give the list of the names of those at 1.
  bool takes_flags = false;
};
using Columns = std::vector<Column>;

// A key's value, if it has one, for Column::named.
inline Names names_in(const std::optional<std::string>& key) { return key ? Names{*key} : Names(); }

struct ColumnChoice {
  Roles roles;
  Names unused;
  // What files that train together must share, such as `text, label from "category"`.
  std::string layout;

  // Such as `text from "query", label from "category" (unused: "id")`.
  std::string text() const;
};

// Those of some columns whose values could be labels.
struct LabelCandidates {
  Names names;
  bool are_flags = false;  // each holds only 0 and 1, or the like
};
using KeepLabels = std::function<LabelCandidates(const Names&)>;

// `present` are the columns of the file `place`, and `trained` the roles of the model that it is
// for, if there is one yet. Throws an InputError if a role has no column, or two could fill it.
ColumnChoice choose_columns(const Names& present, const Columns& columns, const Roles& trained,
                            const std::string& place, const KeepLabels& keep_labels = {});

// `columns`, with each that no key names given its columns in `roles`, if those are all present.
Columns preferring(const Roles& roles, const Names& present, Columns columns);

// Every name under which those columns may come.
Names names_to_look_for(const Columns& columns, const Roles& trained);

// Such as id, ticket_no, created_at, or the "Unnamed: 0" of pandas. class_id is none.
bool is_bookkeeping(const std::string& name);

// The words of a column's name, in lower case: "ticket" and "id" for ticketId or Ticket ID.
Names words_of_name(std::string_view name);

}  // namespace tapeformer
