#pragma once

#include <map>
#include <string>

#include "core/tensor.h"

namespace tapeformer {

// What the layers of a model remember of the tokens so far, so that generation reads each token
// only once. Attention keeps its keys and values here, and any other layer may keep what it likes,
// under its own name. The first axis of every entry is the batch.
class KvCache {
 public:
  // `capacity` is the most positions that it will hold. Memory is taken as they come.
  explicit KvCache(int64_t capacity) : capacity_(capacity) {}

  // The positions that earlier passes read.
  int64_t length() const { return length_; }

  // Stores x, [batch, new positions, ...], after what earlier passes stored under this name.
  // Returns all of it: [batch, length() + new positions, ...]. Call it once in each pass.
  Tensor extend(const std::string& name, const Tensor& x);
  // The same with no copy of the earlier positions, for the last `width` columns of
  // x[batch, new positions, columns]. Returns the store itself, [batch, room, width], in which the
  // positions after the new ones are not yet written.
  const Tensor& append(const std::string& name, const Tensor& x, int64_t width);
  // An entry that does not grow, such as a recurrent layer's state: [batch, ...]. It is undefined
  // until you assign to it.
  Tensor& state(const std::string& name) { return entries_[name]; }

  // Keeps these rows of the batch, in this order and with any repeats, as a beam search needs.
  void select_rows(const std::vector<int32_t>& rows);

 private:
  friend class Transformer;  // which counts the positions at the end of each pass

  int64_t capacity_;
  int64_t length_ = 0;
  std::map<std::string, Tensor> entries_;
};

}  // namespace tapeformer
