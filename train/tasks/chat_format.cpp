#include "train/tasks/chat_format.h"

#include <algorithm>

#include "train/io/libraries.h"

namespace tapeformer {
namespace {

Json message(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

// ShareGPT's files say {"from": "human", "value": ...}.
Json in_usual_form(Json turn) {
  static const Json roles = {{"human", "user"}, {"gpt", "assistant"}};
  if (!member(turn, "from").is_string() || turn.contains("role")) return turn;
  return {{"role", roles.value(turn["from"].get<std::string>(), turn["from"])},
          {"content", member(turn, "value")}};
}

}  // namespace

ChatFormat::ChatFormat(const Task& task)
    : template_(task.chat_template()), ends_(task.special().ends) {
  const Tokenizer& tokenizer = task.tokenizer();
  if (template_.empty()) template_ = tokenizer.chat_template();
  if (template_.empty())
    refuse(
        "this model has no chat template and no labels. Use sample, or fine-tune it with "
        "tasks/chat or tasks/classify");
  Json variables = Json::object();
  for (const auto& [role, ids] : tokenizer.roles()) {
    if (!ids.empty()) variables[role + "_token"] = tokenizer.bytes_of(ids.front());
  }
  variables_ = variables.dump();

  // A base model's template may close a turn with a token that its files do not call an end.
  const std::string text =
      render(Json::array({message("user", "?"), message("assistant", "\x01")}), false);
  const std::string after = text.substr(text.rfind('\x01') + 1);
  std::pair<size_t, int32_t> first = {std::string::npos, 0};
  for (const int32_t id : tokenizer.tables().special)
    first = std::min(first, {after.find(tokenizer.bytes_of(id)), id});
  if (first.first == std::string::npos || after.size() == text.size()) return;
  std::erase(ends_, first.second);
  ends_.insert(ends_.begin(), first.second);
}

std::string ChatFormat::render(const Json& messages, bool asking) const {
  return libraries().render_chat(template_, messages.dump(), variables_, asking);
}

Columns ChatFormat::columns(const DataConfig& data, bool with_answer) {
  Columns columns = {{.role = "prompt",
                      .key = "data.text_field",
                      .named = data.text_field,
                      .usual = {{"messages", "conversations", "conversation"},
                                {"prompt", "instruction"},
                                {"question"},
                                {"source"},
                                {"text"},
                                {"input"}}},
                     // Alpaca's, which follows its instruction.
                     {.role = "input", .usual = {{"input"}}, .need = Column::kOptional},
                     {.role = "system", .usual = {{"system"}}, .need = Column::kOptional}};
  if (!with_answer) return columns;
  columns.push_back({.role = "completion",
                     .key = "data.pair_field",
                     .named = names_in(data.pair_field),
                     .usual = {{"completion", "response", "answer", "output", "target"}},
                     .need = Column::kOptional});
  return columns;
}

Json ChatFormat::messages_of(const Row& row) {
  Json messages = Json::array();
  if (!row.text("system").empty()) messages.push_back(message("system", row.text("system")));
  for (const auto& [column, role] : {std::pair("prompt", "user"), {"completion", "assistant"}}) {
    const Json value = member(row.values, column);
    if (value.is_array()) {
      for (const Json& turn : value) messages.push_back(in_usual_form(turn));
    } else if (role == std::string_view("user")) {
      messages.push_back(message(
          role, row.text(column) + (row.text("input").empty() ? "" : "\n\n" + row.text("input"))));
    } else if (!value.is_null()) {
      messages.push_back(message(role, row.text(column)));
    }
  }
  for (const Json& turn : messages) {
    if (!member(turn, "role").is_string() ||
        !(member(turn, "content").is_string() || turn.contains("tool_calls")))
      row.reject(R"(each message must be like {"role": "user", "content": "some text"})");
  }
  if (messages.empty()) row.reject("there are no messages");
  return messages;
}

}  // namespace tapeformer
