#include "train/tasks/chat_layout.h"

#include <algorithm>

#include "train/tasks/chat_format.h"

namespace tapeformer {
namespace {

std::string spelt(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  std::string text;
  for (const int32_t id : ids) text += tokenizer.bytes_of(id);
  return text;
}

ChatLayout default_layout(const Tokenizer& tokenizer) {
  const std::string start = spelt(tokenizer, tokenizer.tables().before);
  const std::string& end = tokenizer.bytes_of(SpecialTokens(tokenizer).end);
  return {.before_first_question = start + "### user\n",
          .before_answer = "\n### assistant\n",
          .before_later_question = end + "\n### user\n",
          .after_last_question = "\n### assistant\n",
          .before_system = start + "### system\n",
          .after_system = "\n### user\n"};
}

// For a model that answers prompts, each question is framed as one.
ChatLayout layout_of_prompts(const Task& task) {
  constexpr int32_t kText = -1;
  const Tokenizer& tokenizer = task.tokenizer();
  const Ids ids = task.prompting().prompt({kText}).tokens;
  const auto text = std::ranges::find(ids, kText);
  if (text == ids.end()) refuse("its prompts leave out their text");
  const std::string before = spelt(tokenizer, {ids.begin(), text});
  const std::string after = spelt(tokenizer, {text + 1, ids.end()});
  const int32_t end = task.special().end;
  return {.before_first_question = before,
          .before_answer = after,
          .before_later_question =
              (end == SpecialTokens::kAbsent ? "" : tokenizer.bytes_of(end)) + before,
          .after_last_question = after,
          .has_system = false};
}

// What the template writes before each of these messages, and after the last. Nothing if it leaves
// one out.
std::vector<std::string> texts_around(const ChatFormat& format,
                                      const std::vector<const char*>& roles) {
  OrderedJson messages = OrderedJson::array();
  const auto marker = [](size_t index) { return fmt::format("MessageNumber{}", index); };
  for (const char* role : roles) messages.push_back(chat_message(role, marker(messages.size())));
  std::string rest = format.render({}, messages, true);
  std::vector<std::string> texts;
  for (size_t index = 0; index < roles.size(); ++index) {
    const size_t place = rest.find(marker(index));
    if (place == std::string::npos) return {};
    texts.push_back(rest.substr(0, place));
    rest.erase(0, place + marker(index).size());
  }
  texts.push_back(rest);
  return texts;
}

// A short dialogue shows the texts, and others must then agree with them.
ChatLayout layout_by_trial(const ChatFormat& format) {
  using Texts = std::vector<std::string>;
  const Texts seen = texts_around(format, {"user", "assistant", "user"});
  if (seen.empty() || texts_around(format, {"user"}) != Texts{seen[0], seen[3]} ||
      texts_around(format, {"user", "assistant", "user", "assistant", "user"}) !=
          Texts{seen[0], seen[1], seen[2], seen[1], seen[2], seen[3]})
    refuse("its chat template does not lay out every turn in the same way");
  ChatLayout layout{seen[0], seen[1], seen[2], seen[3], false};
  try {
    const Texts first = texts_around(format, {"system", "user"});
    if (first.empty() || first[2] != seen[3] ||
        texts_around(format, {"system", "user", "assistant", "user"}) !=
            Texts{first[0], first[1], seen[1], seen[2], seen[3]})
      return layout;
    return {seen[0], seen[1], seen[2], seen[3], true, first[0], first[1]};
  } catch (const InputError&) {  // some templates refuse a system message
    return layout;
  }
}

}  // namespace

// It needs no new token, so it suits a model whose embedding is frozen.
std::string default_chat_template(const Tokenizer& tokenizer) {
  return "{{ " + Json(spelt(tokenizer, tokenizer.tables().before)).dump() +
         R"( }}{% for message in messages %})" +
         R"({{ '### ' + message['role'] + '\n' + message['content'] }})" +
         R"({% if message['role'] == 'assistant' %}{{ )" +
         Json(tokenizer.bytes_of(SpecialTokens(tokenizer).end)).dump() +
         R"( }}{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '### assistant\n' }}{% endif %})";
}

ChatLayout chat_layout_of(const Task& task) {
  const std::string own = task.prompting().chat_template();
  if (task.prompting().answers() && !own.empty()) return layout_of_prompts(task);
  const Tokenizer& tokenizer = task.tokenizer();
  if (task.special().end != SpecialTokens::kAbsent &&
      (own.empty() ? tokenizer.chat_template() : own) == default_chat_template(tokenizer))
    return default_layout(tokenizer);
  return layout_by_trial(ChatFormat(task));
}

}  // namespace tapeformer
