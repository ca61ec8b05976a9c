#pragma once

// A linear probe, as the start of fine-tuning. A few rows give too few steps to learn a head from
// noise, and while it is noise its gradients spoil the model below it (Kumar and others, 2022).

#include "train/data/batch.h"

namespace tapeformer {

enum class HeadLoss { kSoftmax, kSigmoid, kSquaredError };

// Sets the head to the logistic or ridge regression from the model's last hidden states to
// `targets`, which is f32 [cases, labels]. A case is an example or, with no pooling, a token that
// has a target. `names`, if given, has an example made of each class's name. Those join the fit
// if they agree with the rows. A frozen head stays as it is.
void fit_label_head(const Transformer& model, const std::vector<Example>& examples, HeadLoss loss,
                    const Tensor& targets, const std::vector<Example>& names = {});

}  // namespace tapeformer
