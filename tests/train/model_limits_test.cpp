// Keys that are each in range, but not together.

#include "tests/support.h"

namespace tapeformer {
namespace {

class ModelLimits : public FolderTest {
 protected:
  std::string refusal(const std::string& settings) const {
    write("model.yaml", "model: {vocab_size: 100}\n");
    const Outcome outcome = shell("tapeformer info model.yaml " + settings);
    EXPECT_EQ(outcome.status, 2) << outcome.out;
    return outcome.err;
  }
};

TEST_F(ModelLimits, WhatIsTooLargeToCountIsRefusedWithTheLimit) {
  EXPECT_THAT(refusal("model.layers=10000 model.experts=1024"),
              HasSubstr("10240000 FFNs, and the limit is 250000"));
  EXPECT_THAT(refusal("model.width=1048576 model.experts=2 model.shared_experts=1024"),
              AllOf(HasSubstr("3.6e+16 parameters, and the limit is 1e+15"),
                    HasSubstr("model.shared_experts")));
  EXPECT_THAT(refusal("model.layers=10000 model.heads=4096 model.head_size=4096 "
                      "model.context=16777216"),
              HasSubstr("multiplications for each token, and the limit is 1e+15"));
  EXPECT_THAT(refusal("model.layers=10000 model.ffn_width=1048576 model.context=16777216 "
                      "model.activation=swiglu train.batch_size=1048576"),
              HasSubstr("bytes of memory, and the limit is 1e+24"));
}

TEST_F(ModelLimits, AnOddHeadSizeIsTracedToItsKeys) {
  EXPECT_THAT(refusal("model.positions=rope model.width=36"),
              HasSubstr("the head size is 9 (model.width 36 / model.heads 4)"));
  EXPECT_THAT(refusal("model.positions=rope model.head_size=7"),
              HasSubstr("the head size is 7 (model.head_size). Make it even"));
}

}  // namespace
}  // namespace tapeformer
