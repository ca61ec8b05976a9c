// Shuffles, mma.m16n8k16 and ldmatrix, with their registers laid out as in NVIDIA's PTX manual.

#include <bit>
#include <cstdlib>

#include "tests/cuda/emulator/emulator.h"

namespace emulator {
namespace {

using Lanes = Lane* const[32];

uint32_t half_of(uint32_t word, int half) { return word >> (16 * half) & 0xFFFF; }
float number_in(uint32_t word, int half) { return std::bit_cast<float>(half_of(word, half) << 16); }

void shuffle(const Lanes& lanes) {
  float before[32];
  for (int i = 0; i < 32; ++i) before[i] = lanes[i]->value;
  for (int i = 0; i < 32; ++i) lanes[i]->value = before[(i ^ lanes[i]->mask) % 32];
}

// Lane 4g + t holds the columns 2t and 2t + 1 of row g of each 8 x 8 part of a and c, and those
// rows of column g of b.
void multiply(const Lanes& lanes) {
  static const bool is_broken = std::getenv("TAPEFORMER_EMULATOR_BROKEN_TENSOR_CORES") != nullptr;
  float b[16][8];
  for (int k = 0; k < 16; ++k) {
    for (int n = 0; n < 8; ++n) b[k][n] = number_in(lanes[4 * n + k % 8 / 2]->b[k / 8], k % 2);
  }
  for (int m = 0; m < 16; ++m) {
    float row[8] = {};
    for (int k = is_broken ? 1 : 0; k < 16; ++k) {
      const float a = number_in(lanes[m % 8 * 4 + k % 8 / 2]->words[m / 8 + k / 8 * 2], k % 2);
      for (int n = 0; n < 8; ++n) row[n] += a * b[k][n];
    }
    for (int n = 0; n < 8; ++n) lanes[m % 8 * 4 + n / 2]->c[m / 8 * 2 + n % 2] += row[n];
  }
}

// Lane 8i + r brings row r of matrix i, and leaves with its part of all four.
void spread(const Lanes& lanes, bool transposed) {
  uint32_t cells[4][8][8];
  for (int row = 0; row < 32; ++row) {
    for (int column = 0; column < 8; ++column) {
      auto& matrix = cells[row / 8];
      (transposed ? matrix[column][row % 8] : matrix[row % 8][column]) =
          half_of(lanes[row]->words[column / 2], column % 2);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const uint32_t* pair = &cells[i][lane / 4][lane % 4 * 2];
      lanes[lane]->words[i] = pair[0] | pair[1] << 16;
    }
  }
}

}  // namespace

void carry_out(WarpOp op, Lane* const (&lanes)[32]) {
  if (op == WarpOp::kShuffle) return shuffle(lanes);
  if (op == WarpOp::kMultiply) return multiply(lanes);
  spread(lanes, op == WarpOp::kSpreadTransposed);
}

}  // namespace emulator
