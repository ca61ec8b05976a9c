#pragma once

// What train.minutes chooses for a new model of running text. docs/pretraining.md has the rule, and
// the sweeps that it was fitted to. A key that the user has set always stays.

#include "train/config/config.h"
#include "train/data/source.h"

namespace tapeformer {

// A run with a time budget passes over its data at most this often.
constexpr int kMostPasses = 30;

// What a run has to spend.
struct Resources {
  double flops = 0;
  double bytes = 0;  // of training text. It may be infinite
};

// Whether it starts a new model on running text, and sets train.minutes. That holds even if
// train.steps or train.epochs came later, so that a recipe with open sizes works with those too.
bool has_open_sizes(const Request& request);

// Under data.weights, a source that comes more often than its size warrants makes this less.
double bytes_of_text(const Split& split);

// Before the data is read: a data.validation_fraction that is quick to score, by the files' sizes.
void choose_validation_share(Request& request);

// The vocabulary, the shape, the context, the batch, the rates and the regularisation.
void choose_sizes(const Resources& resources, Request& request);

// The compute for which that gives the request's own train.steps or train.epochs.
double flops_of_length(double bytes, const Request& request);

// Takes what a new run would choose from `earlier`, as if the user had set it.
void keep_sizes(const Config& earlier, Request& request);

// The values of those keys, on a few lines.
std::string describe_sizes(const Config& config);

}  // namespace tapeformer
