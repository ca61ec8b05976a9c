#pragma once

// Chat data comes in many layouts: OpenAI's, ShareGPT's, Alpaca's, Dolly's and more. Each row of
// any of them becomes a Dialogue.

#include "train/data/rows.h"

namespace tapeformer {

struct Dialogue {  // NOLINT(bugprone-exception-escape): destroying Json allocates
  // As transformers' templates take them: objects with a "role" and a "content".
  OrderedJson messages = OrderedJson::array();
  std::vector<bool> is_scored;  // for each message: whether it is an answer to learn
  OrderedJson variables = OrderedJson::object();  // what else the template gets, such as "tools"

  int64_t size() const { return std::ssize(is_scored); }
  bool is_from(int64_t index, const char* role) const { return messages[index]["role"] == role; }
  void add(OrderedJson message, bool scored = false);
  // Leaves the messages before the last answers, which a model is then asked to give again.
  void remove_last_answers();
  // Removes the first `count` messages after those of the system.
  void remove_oldest(int64_t count);

  // Where what a model reads may begin, when older turns must go: after the system messages that
  // open the dialogue, and then at each turn of the user's.
  std::vector<int64_t> starts() const;
  // Those opening messages, and then the messages [first, end).
  OrderedJson excerpt(int64_t first, int64_t end) const;
};

OrderedJson chat_message(const char* role, const std::string& content);

// A row has messages, or a prompt and perhaps its completion.
Columns chat_columns(const DataConfig& data, bool with_answer);
// Throws an InputError, which does not name the row, if a value is of no known form.
Dialogue dialogue_of(const Row& row);

// The rows of a file to train or evaluate on. Throws an InputError if some are answers to avoid.
RowStream stream_chats(const DataFile& file, const DataConfig& config);

}  // namespace tapeformer
