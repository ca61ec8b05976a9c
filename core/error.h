#pragma once

#include <stdexcept>

namespace tapeformer {

// Everything the library throws on purpose. The message is written for the person who reads it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A mistake in a config, a data file or a command line. The program exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace tapeformer
