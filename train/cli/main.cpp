#include "train/tapeformer.h"

int main(int argc, char** argv) { return tapeformer::run_program(argc, argv); }
