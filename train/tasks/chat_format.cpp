#include "train/tasks/chat_format.h"

#include <algorithm>

#include "train/io/libraries.h"
#include "train/tokenizers/continuation.h"

namespace tapeformer {
namespace {

// It is put inside a special token's name where that was typed, so that no tokenizer finds the
// name. Unicode reserves this code point for a program's own use.
constexpr std::string_view kTypedMark = "\uFDD0";

// After the name's last letter, as in "<|endoftext" and "|>", where a tokenizer would cut anyway.
size_t place_for_mark(const std::string& name) {
  for (size_t i = name.size() - 1; i > 0; --i) {
    const auto is_letter = [&](size_t at) {
      return std::isalnum(static_cast<uint8_t>(name[at])) != 0;
    };
    if (is_letter(i - 1) && !is_letter(i)) return i;
  }
  return std::find_if(name.begin() + 1, name.end(), starts_character) - name.begin();
}

}  // namespace

ChatFormat::ChatFormat(const Task& task)
    : tokenizer_(task.tokenizer()),
      template_(task.prompting().chat_template()),
      ends_(task.special().ends) {
  if (template_.empty()) template_ = tokenizer_.chat_template();
  if (template_.empty())
    refuse(
        "this model has no chat template and no labels. Use sample, or fine-tune it with "
        "tasks/chat or tasks/classify");
  encode_ = tokenizer_.encoder();
  for (const auto& [role, ids] : tokenizer_.roles()) {
    if (!ids.empty()) variables_[role + "_token"] = tokenizer_.bytes_of(ids.front());
  }
  for (const int32_t id : tokenizer_.tables().special) {
    if (!tokenizer_.bytes_of(id).empty())
      special_names_.add({tokenizer_.bytes_of(id), id, false, false});
  }
  find_end_of_turn();
}

// A base model's template may close a turn with a token that its files do not call an end.
void ChatFormat::find_end_of_turn() {
  const std::string text =
      render({}, OrderedJson::array({chat_message("user", "?"), chat_message("assistant", "\x01")}),
             false);
  const std::string after = text.substr(text.rfind('\x01') + 1);
  std::pair<size_t, int32_t> first = {std::string::npos, 0};
  for (const int32_t id : tokenizer_.tables().special)
    first = std::min(first, {after.find(tokenizer_.bytes_of(id)), id});
  if (first.first == std::string::npos || after.size() == text.size()) return;
  std::erase(ends_, first.second);
  ends_.insert(ends_.begin(), first.second);
}

std::string ChatFormat::escaped(const std::string& json) const {
  std::string result;
  special_names_.split(
      json, [&](std::string_view plain) { result += plain; },
      [&](int32_t id) {
        std::string name = tokenizer_.bytes_of(id);
        result += name.insert(place_for_mark(name), kTypedMark);
      });
  return result;
}

std::string ChatFormat::render(const Dialogue& dialogue, const OrderedJson& messages,
                               bool asking) const {
  // The two objects become one. Only the dialogue's part is escaped, as ours names the tokens.
  std::string variables = variables_.dump();
  if (!dialogue.variables.empty()) {
    variables.pop_back();
    variables += (variables_.empty() ? "" : ",") + escaped(dialogue.variables.dump()).substr(1);
  }
  return libraries().render_chat(template_, escaped(messages.dump()), variables, asking);
}

Ids ChatFormat::encode(std::string_view rendered) const {
  size_t mark = rendered.find(kTypedMark);
  Ids ids = encode_(rendered.substr(0, mark));
  while (mark != std::string::npos) {
    rendered.remove_prefix(mark + kTypedMark.size());
    mark = rendered.find(kTypedMark);
    const Ids more =
        encode_continuation(std::string(rendered.substr(0, mark)), tokenizer_, encode_);
    ids.insert(ids.end(), more.begin(), more.end());
  }
  return ids;
}

// A thing has a place if the text changes with it. Each kind is tried only once.
void ChatFormat::check_places(const Dialogue& dialogue, bool for_training) const {
  const auto check = [&](const std::string& what, int64_t index, const auto& change) {
    if (has_place_.contains(what)) return;
    // Up to the next answer, since a template may put one message inside a later one.
    int64_t end = index + 1;
    while (end < dialogue.size() && !dialogue.is_from(end - 1, "assistant")) ++end;
    const bool asking = !dialogue.is_from(end - 1, "assistant");
    Dialogue part{.messages = dialogue.excerpt(0, end), .variables = dialogue.variables};
    const std::string text = render(part, part.messages, asking);
    change(part);
    if (render(part, part.messages, asking) == text) {
      refuse(
          "this model's chat template has no place for {}. Use a model whose template has, or "
          "write that into the text of another message",
          what);
    }
    has_place_.insert(what);
  };
  for (const char* name : {"tools", "documents"}) {
    if (dialogue.variables.contains(name))
      check(fmt::format("\"{}\"", name), 0, [&](Dialogue& part) { part.variables.erase(name); });
  }
  for (int64_t i = 0; i < dialogue.size(); ++i) {
    const OrderedJson& message = dialogue.messages[i];
    if (!dialogue.is_from(i, "assistant")) {
      const bool is_late = i > 0 && dialogue.is_from(i, "system");
      check(fmt::format("a {}message of the role {}", is_late ? "later " : "",
                        message["role"].dump()),
            i, [&](Dialogue& part) {
              part.messages[i]["content"] = "?" + message["content"].get<std::string>();
            });
    }
    for (const std::string field : {"tool_calls", "reasoning_content", "reasoning", "thinking"}) {
      const OrderedJson& value = member(message, field);
      if (value.is_null() || (value.is_string() && is_blank(value.get<std::string>()))) continue;
      if (field == "tool_calls" || (for_training && dialogue.is_scored[i]))
        check('"' + field + '"', i, [&](Dialogue& part) { part.messages[i].erase(field); });
    }
  }
}

ChatPrompt ChatFormat::prompt(const Dialogue& dialogue, int64_t most, int64_t context) const {
  check_places(dialogue, false);
  const std::vector<int64_t> starts = dialogue.starts();
  const auto ids_from = [&](int64_t start) {
    return encode(render(dialogue, dialogue.excerpt(start, dialogue.size()), true));
  };
  auto start = starts.begin();
  Ids ids = ids_from(*start);
  if (std::ssize(ids) > most && starts.size() > 1) {
    start = std::partition_point(starts.begin() + 1, starts.end() - 1,
                                 [&](int64_t first) { return std::ssize(ids_from(first)) > most; });
    ids = ids_from(*start);
  }
  if (std::ssize(ids) > context) {
    refuse("this prompt has {} tokens{}, and the model can read {}. Shorten it", ids.size(),
           starts.size() > 1 ? " without its older turns" : "", context);
  }
  return {std::move(ids), *start - starts.front(), *start != starts.back()};
}

}  // namespace tapeformer
