#include "train/tasks/chat_examples.h"

#include <algorithm>

#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

// Some consecutive turns, of which the last is an answer.
struct Passage {
  std::string text;
  Ids ids;                      // they end in the answer's end token
  std::vector<bool> is_scored;  // for each of them
  bool text_has_end = true;     // whether the template wrote that token
};

class DialogueCutter {
 public:
  // With `in_steps`, each answer is rendered after only the exchange before it, and its text is
  // joined to the rest. That takes linear time, but a template may, say, number the turns.
  DialogueCutter(const ChatFormat& format, const Dialogue& dialogue, int64_t context, int32_t end,
                 bool in_steps)
      : format_(format),
        dialogue_(dialogue),
        starts_(dialogue.starts()),
        context_(context),
        end_(end),
        in_steps_(in_steps) {}

  // Nothing if the steps did not add up to what the template makes of the whole.
  std::optional<std::vector<Example>> cut() && {
    for (int64_t i = 1; i < dialogue_.size() && steps_add_up_; ++i) {
      if (dialogue_.is_from(i, "assistant")) add_answer(i);
    }
    close();
    return steps_add_up_ ? std::optional(std::move(examples_)) : std::nullopt;
  }

 private:
  using Start = std::vector<int64_t>::const_iterator;

  Start start_of_round(int64_t index) const { return std::ranges::upper_bound(starts_, index) - 1; }
  bool fits(size_t ids) const { return static_cast<int64_t>(ids) <= context_ + 1; }

  void add_answer(int64_t index) {
    const std::optional<Passage> more = open_ ? continuation(index) : std::nullopt;
    const Start latest = start_of_round(index);
    if (more && (fits(open_->ids.size() + more->ids.size() - 1) || start_ == latest)) {
      open_->text += more->text;
      open_->ids.insert(open_->ids.end(), more->ids.begin() + 1, more->ids.end());
      open_->is_scored.insert(open_->is_scored.end(), more->is_scored.begin() + 1,
                              more->is_scored.end());
      open_->text_has_end = more->text_has_end;
      last_ = index;
      return;
    }
    close();
    if (!dialogue_.is_scored[index]) return;
    const auto from = [&](int64_t first) {
      return answer_after(dialogue_.excerpt(first, index), index);
    };
    open_ = from(*start_);
    if (!fits(open_->ids.size()) && start_ != latest) {
      start_ = std::partition_point(start_ + 1, latest,
                                    [&](int64_t first) { return !fits(from(first).ids.size()); });
      // Half of the history makes room for the next answers, which can then share this example.
      if (more) start_ += (latest - start_) / 2;
      open_ = from(*start_);
    }
    last_ = index;
  }

  // What the turns up to the answer `index` add to the open passage, with its end token repeated as
  // the first id. Nothing if the template rewrites that passage when they come.
  std::optional<Passage> continuation(int64_t index) const {
    if (!open_->text_has_end) return std::nullopt;
    const int64_t asked = *start_of_round(last_);
    OrderedJson messages = in_steps_ ? dialogue_.excerpt(asked, std::min(asked + 1, last_))
                                     : dialogue_.excerpt(*start_, last_);
    messages.push_back(dialogue_.messages[last_]);
    const std::string old = format_.render(dialogue_, messages, false);
    for (int64_t i = last_ + 1; i < index; ++i) messages.push_back(dialogue_.messages[i]);
    const auto [prompt, whole] = render_around_answer(std::move(messages), index);
    const size_t end = old.rfind(format_.tokenizer().bytes_of(open_->ids.back()));
    if (end == std::string::npos || !whole.starts_with(old) || prompt <= end) return std::nullopt;
    Passage more = passage_of(whole.substr(end), prompt - end, index);
    more.text = whole.substr(old.size());
    return more.ids.front() == open_->ids.back() ? std::optional(more) : std::nullopt;
  }

  Passage answer_after(OrderedJson messages, int64_t index) const {
    const auto [prompt, whole] = render_around_answer(std::move(messages), index);
    return passage_of(whole, prompt, index);
  }

  // How many bytes come before the answer `index`, and the text of the messages with that answer.
  std::pair<size_t, std::string> render_around_answer(OrderedJson messages, int64_t index) const {
    const std::string before = format_.render(dialogue_, messages, true);
    messages.push_back(dialogue_.messages[index]);
    std::string whole = format_.render(dialogue_, messages, false);
    // Some templates ask for an answer with more of a header than they give a finished one.
    size_t shared = std::ranges::mismatch(before, whole).in1 - before.begin();
    while (shared < before.size() && !starts_character(before[shared])) --shared;
    return {shared, std::move(whole)};
  }

  // Of `text`, only what follows the first `prompt_bytes` can be scored.
  Passage passage_of(const std::string& text, size_t prompt_bytes, int64_t index) const {
    const Ids prompt = format_.encode(text.substr(0, prompt_bytes));
    if (prompt.empty()) refuse("the chat template puts nothing before an answer");
    Passage passage{text, format_.encode(text)};
    Ids& ids = passage.ids;
    // An answer's first token may have merged with its header, as it cannot when it is generated.
    if (std::ranges::mismatch(ids, prompt).in2 != prompt.end())
      ids = joined({prompt, format_.encode(text.substr(prompt_bytes))});
    const Ids& ends = format_.end_tokens();
    const auto end =
        std::find_first_of(ids.rbegin(), ids.rend() - std::ssize(prompt), ends.begin(), ends.end());
    passage.text_has_end = end.base() - ids.begin() > std::ssize(prompt);
    if (passage.text_has_end) {
      ids.erase(end.base(), ids.end());
    } else {
      ids.push_back(end_);
    }
    passage.is_scored.resize(prompt.size());
    passage.is_scored.resize(ids.size(), dialogue_.is_scored[index]);
    return passage;
  }

  void close() {
    if (!open_) return;
    if (in_steps_ &&
        open_->text != format_.render(dialogue_, dialogue_.excerpt(*start_, last_ + 1), false))
      steps_add_up_ = false;
    add_windows(*open_);
    open_.reset();
  }

  // One exchange may be longer than the context. It is then read in windows that overlap by half.
  void add_windows(const Passage& passage) {
    const std::vector<bool>& scored = passage.is_scored;
    const int64_t size = scored.rend() - std::find(scored.rbegin(), scored.rend(), true);
    const auto first_scored_from = [&](int64_t place) {
      return std::find(scored.begin() + place, scored.end(), true) - scored.begin();
    };
    for (int64_t next = first_scored_from(0); next < size;) {
      const int64_t begin =
          next <= context_ ? 0 : std::min(next - context_ / 2, size - context_ - 1);
      const int64_t end = std::min(size, begin + context_ + 1);
      Example& example = examples_.emplace_back(
          shifted({passage.ids.begin() + begin, passage.ids.begin() + end}, next - begin));
      for (int64_t i = next; i < end; ++i) {
        if (!scored[i]) example.targets[i - begin - 1] = kNoTarget;
      }
      example.truncated = begin > 0 || start_ != starts_.begin();
      next = first_scored_from(end);
    }
  }

  const ChatFormat& format_;
  const Dialogue& dialogue_;
  const std::vector<int64_t> starts_;
  const int64_t context_;
  const int32_t end_;
  const bool in_steps_;
  bool steps_add_up_ = true;
  std::optional<Passage> open_;    // the one that the next answer may join
  Start start_ = starts_.begin();  // its first message
  int64_t last_ = 0;               // its last
  std::vector<Example> examples_;
};

}  // namespace

std::vector<Example> examples_of_dialogue(const ChatFormat& format, const Dialogue& dialogue,
                                          int64_t context, int32_t end) {
  format.check_places(dialogue, true);
  if (auto examples = DialogueCutter(format, dialogue, context, end, true).cut())
    return std::move(*examples);
  return *DialogueCutter(format, dialogue, context, end, false).cut();
}

}  // namespace tapeformer
