#include "train/tasks/dialogue.h"

#include <algorithm>

#include "train/data/records.h"

namespace tapeformer {
namespace {

// A table's cell, and some fields of JSON, hold a list or an object as text.
OrderedJson unquoted(const OrderedJson& value) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  const size_t first = text.find_first_not_of(" \t\n");
  if (first == std::string::npos || (text[first] != '[' && text[first] != '{')) return value;
  try {
    return parse_ordered_json(text, "");
  } catch (const InputError&) {
    return value;
  }
}

bool is_message(const OrderedJson& value) {
  return member(value, "role").is_string() || member(value, "from").is_string();
}

// The messages that a column holds, or null if it holds a text.
OrderedJson messages_in(const OrderedJson& value) {
  if (value.is_structured()) return value.is_array() ? value : OrderedJson::array({value});
  const OrderedJson list = unquoted(value);
  if (list.is_string() && list.get_ref<const std::string&>().starts_with("[{'") &&
      list.get_ref<const std::string&>().ends_with("}]"))
    refuse("these messages are written as Python prints them. Save them as JSON, with json.dumps");
  return list.is_array() && !list.empty() && is_message(list[0]) ? list : OrderedJson();
}

// Content may be a list of parts, such as [{"type": "text", "text": "Hi"}].
std::string text_of_content(const OrderedJson& content) {
  if (!content.is_array()) {
    if (content.is_object()) refuse("the content of a message is a JSON object, and not text");
    return content.is_string() ? content.get<std::string>()
           : content.is_null() ? ""
                               : content.dump();
  }
  std::string text;
  for (const OrderedJson& part : content) {
    const OrderedJson& words = part.is_string() ? part : member(part, "text");
    if (!words.is_string())
      refuse("a message has a part of the type {}, and only text is read",
             member(part, "type").dump());
    text += (text.empty() ? "" : "\n") + words.get<std::string>();
  }
  return text;
}

// Whether a "weight" or the like lets an answer be learnt. None does.
bool counts(const OrderedJson& weight, const char* name) {
  if (weight.is_null()) return true;
  const std::string text =
      case_folded(weight.is_string() ? weight.get<std::string>() : weight.dump());
  const std::optional<double> number = text == "true"    ? 1
                                       : text == "false" ? 0
                                                         : number_in_text(text);
  if (number != 0.0 && number != 1.0) {
    refuse(R"("{}" is {}, and can be only 1, to learn an answer, or 0. Rename it if it means )"
           "something else",
           name, weight.dump());
  }
  return number == 1.0;
}

// Templates take a call's arguments as an object, and OpenAI's files have them as text.
OrderedJson tool_calls_in(const OrderedJson& value, bool are_bare) {
  OrderedJson calls = unquoted(value);
  if (calls.is_object()) calls = OrderedJson::array({calls});
  if (!calls.is_array() || !std::ranges::all_of(calls, &OrderedJson::is_object))
    refuse(R"(a tool call must be like {{"name": "find", "arguments": {{"id": 7}}}})");
  for (OrderedJson& call : calls) {
    if (are_bare) call = {{"type", "function"}, {"function", call}};
    OrderedJson& function = member(call, "function").is_object() ? call["function"] : call;
    if (function.contains("arguments")) function["arguments"] = unquoted(function["arguments"]);
  }
  return calls;
}

std::string usual_role(const std::string& role) {
  static const std::map<std::string, std::string> synonyms = {
      {"human", "user"},     {"gpt", "assistant"},    {"chatgpt", "assistant"},
      {"bot", "assistant"},  {"model", "assistant"},  {"ai", "assistant"},
      {"bing", "assistant"}, {"bard", "assistant"},   {"function_call", "assistant"},
      {"function", "tool"},  {"observation", "tool"}, {"developer", "system"},
      {"user", "user"},      {"system", "system"},    {"assistant", "assistant"}};
  const auto found = synonyms.find(case_folded(role));
  return found != synonyms.end() ? found->second : role;
}

// A tool may answer with any JSON, and not only with text or its parts.
bool is_result(const OrderedJson& content) {
  const auto is_part = [](const OrderedJson& item) { return member(item, "type") == "text"; };
  return content.is_object() || (content.is_array() && !std::ranges::all_of(content, is_part));
}

// ShareGPT's files say {"from": "human", "value": ...}. Parquet gives every message the fields that
// any has, as null.
void add_turn(Dialogue& dialogue, const OrderedJson& turn, bool may_be_scored) {
  OrderedJson message = {{"role", nullptr}, {"content", nullptr}};
  bool is_scored = may_be_scored;
  for (auto field = turn.begin(); turn.is_object() && field != turn.end(); ++field) {
    const std::string& key = field.key();
    if (field->is_null() || (key == "tool_calls" && field->empty())) continue;
    if (key == "weight" || key == "train" || key == "training" || key == "loss") {
      is_scored = counts(*field, key.c_str()) && is_scored;
    } else if (key == "tool_calls" || key == "function_call") {
      message["tool_calls"] = tool_calls_in(*field, key == "function_call");
    } else if (key == "from" && !member(turn, "role").is_string()) {
      message["role"] = *field;
    } else if ((key == "value" || key == "parts") && member(turn, "content").is_null()) {
      message["content"] = *field;
    } else {
      message[key] = *field;
    }
  }
  if (message["role"] == "function_call") {
    const OrderedJson calls = std::exchange(message["content"], "");
    message["tool_calls"] = tool_calls_in(calls, true);
  }
  if (!message["role"].is_string() ||
      (message["content"].is_null() && !message.contains("tool_calls")))
    refuse(R"(each message must be like {{"role": "user", "content": "some text"}})");
  const std::string role = usual_role(message["role"]);
  message["role"] = role;
  OrderedJson& content = message["content"];
  content = role == "tool" && is_result(content) ? content.dump() : text_of_content(content);
  dialogue.add(std::move(message), is_scored && role == "assistant");
}

// Earlier turns, as messages or as pairs of a question and its answer. They are not scored.
void add_history(Dialogue& dialogue, const OrderedJson& history) {
  for (const OrderedJson& turn : history) {
    if (is_message(turn)) {
      add_turn(dialogue, turn, false);
    } else if (turn.is_array() && turn.size() == 2) {
      dialogue.add(chat_message("user", text_of_content(turn[0])));
      dialogue.add(chat_message("assistant", text_of_content(turn[1])));
    } else {
      refuse(R"("history" must be a list of messages, or of [question, answer] pairs)");
    }
  }
}

OrderedJson variables_of(const Row& row) {
  OrderedJson variables = unquoted(member(row.values, "chat_template_kwargs"));
  if (variables.is_null()) variables = OrderedJson::object();
  if (!variables.is_object()) refuse(R"("chat_template_kwargs" must be a JSON object)");
  for (const std::string role : {"tools", "functions", "documents"}) {
    const OrderedJson list = unquoted(member(row.values, role));
    if (list.empty()) continue;
    if (!list.is_array()) refuse(R"("{}" must be a JSON list)", role);
    const bool are_bare = role == "functions";  // OpenAI's older form of tools
    OrderedJson& variable = variables[are_bare ? "tools" : role];
    if (!variable.is_null()) refuse(R"(this row gives its "{}" twice)", are_bare ? "tools" : role);
    for (const OrderedJson& item : list)
      variable.push_back(are_bare ? OrderedJson{{"type", "function"}, {"function", item}} : item);
  }
  return variables;
}

// The row's own turns: those of its prompt, and then those of its completion.
Dialogue turns_of(const Row& row) {
  Dialogue prompt, completion;
  const auto read = [&](const char* column, const char* role, Dialogue& into) {
    const OrderedJson& value = member(row.values, column);
    const OrderedJson list = messages_in(value);
    for (const OrderedJson& turn : list) add_turn(into, turn, true);
    if (list.is_null() && (!value.is_null() || &into == &prompt))
      add_turn(into, chat_message(role, row.text(column)), true);
  };
  read("prompt", "user", prompt);
  read("completion", "assistant", completion);
  // A completion, such as the "chosen" of preference data, may repeat its prompt.
  const auto asked =
      std::ranges::find(prompt.messages, "user", [](auto& turn) { return turn["role"]; });
  if (asked != prompt.messages.end() && completion.size() > 0 &&
      !completion.is_from(0, "assistant") && std::ranges::count(completion.messages, *asked) > 0)
    return completion;
  for (int64_t i = 0; i < completion.size(); ++i)
    prompt.add(completion.messages[i], completion.is_scored[i]);
  return prompt;
}

}  // namespace

void Dialogue::add(OrderedJson message, bool scored) {
  messages.push_back(std::move(message));
  is_scored.push_back(scored);
}

void Dialogue::remove_last_answers() {
  while (size() > 1 && is_from(size() - 1, "assistant")) {
    messages.erase(size() - 1);
    is_scored.pop_back();
  }
}

void Dialogue::remove_oldest(int64_t count) {
  const int64_t first = starts().front();
  messages.erase(messages.begin() + first, messages.begin() + first + count);
  is_scored.erase(is_scored.begin() + first, is_scored.begin() + first + count);
}

std::vector<int64_t> Dialogue::starts() const {
  int64_t index = 0;
  while (index < size() && is_from(index, "system")) ++index;
  std::vector<int64_t> found = {index};
  while (++index < size()) {
    if (is_from(index, "user") && !is_from(index - 1, "user")) found.push_back(index);
  }
  return found;
}

OrderedJson Dialogue::excerpt(int64_t first, int64_t end) const {
  OrderedJson some = OrderedJson::array();
  for (int64_t i = 0; i < first && is_from(i, "system"); ++i) some.push_back(messages[i]);
  for (int64_t i = first; i < end; ++i) some.push_back(messages[i]);
  return some;
}

OrderedJson chat_message(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

Columns chat_columns(const DataConfig& data, bool with_answer) {
  const auto optional = [](const char* role, std::vector<Names> usual) {
    return Column{.role = role, .usual = std::move(usual), .need = Column::kOptional};
  };
  Columns columns = {{.role = "prompt",
                      .key = "data.text_field",
                      .named = data.text_field,
                      .usual = {{"messages", "conversations", "conversation"},
                                {"prompt", "instruction", "question", "query", "problem"},
                                {"inputs", "user"},
                                {"text"},
                                {"input"},
                                {"source"}}},
                     optional("input", {{"input"}}),  // Alpaca's, which follows its instruction
                     optional("context", {{"context", "contexts"}}),  // Dolly's, likewise
                     optional("system", {{"system", "system_prompt", "system_message"}}),
                     optional("history", {{"history", "chat_history", "conversation_history"}}),
                     optional("tools", {{"tools"}}),
                     optional("functions", {{"functions"}}),
                     optional("documents", {{"documents"}}),
                     optional("chat_template_kwargs", {{"chat_template_kwargs"}})};
  if (!with_answer) return columns;
  columns.push_back({.role = "completion",
                     .key = "data.pair_field",
                     .named = names_in(data.pair_field),
                     .usual = {{"completion", "response", "answer", "output", "target"},
                               {"targets", "assistant", "solution", "chosen"}},
                     .need = Column::kOptional});
  columns.push_back(optional("weight", {{"weight"}}));
  return columns;
}

Dialogue dialogue_of(const Row& row) {
  Dialogue turns = turns_of(row);
  if (turns.size() == 0) refuse("there are no messages");
  Dialogue dialogue{.variables = variables_of(row)};
  const OrderedJson system = chat_message("system", text_of_content(member(row.values, "system")));
  if (row.values.contains("system") && system != turns.messages[0]) dialogue.add(system);

  // What belongs with the user's first message.
  const OrderedJson history = unquoted(member(row.values, "history"));
  std::string before, after;
  if (history.is_primitive() && !history.is_null()) before = text_of_content(history) + "\n\n";
  for (const char* role : {"input", "context"}) {
    const OrderedJson& value = member(row.values, role);
    if (value.is_object())
      refuse(R"("{}" is a JSON object, and not text. Make it text, or rename it)", role);
    const std::string text = text_of_content(value);
    if (!text.empty()) after += "\n\n" + text;
  }
  const bool row_counts = counts(member(row.values, "weight"), "weight");
  const int64_t first = turns.starts().front();
  for (int64_t i = 0; i < turns.size(); ++i) {
    if (i == first && history.is_structured()) add_history(dialogue, history);
    OrderedJson& message = turns.messages[i];
    if (turns.is_from(i, "user")) {
      message["content"] = std::exchange(before, "") + message["content"].get<std::string>() +
                           std::exchange(after, "");
    }
    dialogue.add(std::move(message), row_counts && turns.is_scored[i]);
  }
  if (!before.empty() || !after.empty())
    refuse(R"(its "input", "context" or "history" needs a message of the user's to go with)");
  return dialogue;
}

RowStream stream_chats(const DataFile& file, const DataConfig& config) {
  RowStream rows = stream_rows(file, config, chat_columns(config, true));
  for (const std::string& name : rows.columns.unused) {
    const Names words = words_of_name(name);
    if (std::ranges::count(words, "rejected") > 0 && !config.pair_field) {
      refuse(
          "{} has answers to avoid, in the column {}, and chat training has no use for those. To "
          "learn from both, use tasks/dpo. To learn the preferred ones alone, name their column, "
          "as in data.pair_field=chosen",
          file.path.string(), list_of_names({name}));
    }
    // In unpaired preference data, it says whether the answer is a good one.
    if (!same_name(name, "label") && !same_name(name, "kto_tag")) continue;
    const RowStream labels = stream_rows(
        file, config, {{.role = "verdict", .named = {name}, .need = Column::kOptional}});
    while (const std::optional<Row> row = labels.next()) {
      const OrderedJson& label = member(row->values, "verdict");
      if (label != false && label != "False" && label != "false") continue;
      row->reject(fmt::format(
          R"({} is false, as for an answer to avoid. Rename that column to "weight" to learn only )"
          "the others, or to any other name to learn all",
          list_of_names({name})));
    }
  }
  return rows;
}

}  // namespace tapeformer
