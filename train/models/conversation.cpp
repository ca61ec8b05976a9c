#include "train/models/conversation.h"

#include <algorithm>

#include "autograd/tape.h"

namespace tapeformer {

Conversation::Conversation(const TextModel& model, const TextModel::Sampling& sampling)
    : model_(model),
      format_(model.task()),
      sampling_(sampling),
      random_(Random(sampling.seed).fork("sample")) {
  if (!model.config().model.predicts_tokens())
    refuse("this model gives labels or vectors, and no tokens. Use predict");
}

// Some templates rewrite earlier turns, and then all is read again.
void Conversation::read(const std::string& prompt) {
  const Tokenizer& tokenizer = model_.task().tokenizer();
  const bool goes_on =
      generator_ && prompt.starts_with(text_) && model_.config().model.family == Family::kDecoder;
  const Ids more = tokenizer.encode(prompt.substr(goes_on ? text_.size() : 0));
  const size_t length = more.size() + (goes_on ? ids_.size() : 0);
  if (static_cast<int64_t>(length) > model_.config().model.context)
    refuse("this conversation has {} tokens, and the model can read {}. Start a new one", length,
           model_.config().model.context);
  ids_ = joined({goes_on ? ids_ : Ids(), more});
  text_ = prompt;
  if (!goes_on) generator_.emplace(model_.transformer(), Prompt{more});
  for (const int32_t id : goes_on ? more : Ids()) generator_->append(id);
}

std::string Conversation::answer(const Json& messages,
                                 const std::function<void(const std::string&)>& write) {
  const Precision precision(model_.precision());
  read(format_.render(messages, true));
  TextStream stream(model_.task().tokenizer());
  std::string whole;
  const auto add = [&](const std::string& piece) {
    whole += piece;
    write(piece);
  };
  const int64_t most =
      std::min(sampling_.tokens, model_.config().model.context + 1 - std::ssize(ids_));
  int64_t written = 0;
  for (; written < most; ++written) {
    const int32_t token = sample_token(generator_->logits(), sampling_.options, random_);
    if (std::ranges::count(format_.end_tokens(), token) > 0) break;
    generator_->append(token);
    ids_.push_back(token);
    add(stream.feed(token));
  }
  add(stream.finish());
  text_ += whole;
  is_cut_ = written == most;
  return whole;
}

}  // namespace tapeformer
