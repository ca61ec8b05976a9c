#pragma once

// How the engine behaves inside an interpreter: it computes without the GIL, takes the GIL to call
// back, and learns of Ctrl-C from Python, without a signal handler of its own.

#include <nanobind/nanobind.h>

#include <exception>
#include <memory>

#include "train/io/progress.h"

namespace tapeformer::python {

namespace nb = nanobind;

// A Python object that C++ may copy and drop on any thread, with or without the GIL.
class SharedPyObject {
 public:
  explicit SharedPyObject(nb::handle object);
  nb::handle get() const { return object_.get(); }

 private:
  std::shared_ptr<PyObject> object_;
};

// Listens to one piece of work. `display` has the methods note(line) and status(line). An exception
// from it, or from a signal's handler, asks the work to stop, and is raised once it has.
class PythonListener : public Listener {
 public:
  explicit PythonListener(nb::handle display);
  ~PythonListener() override;

  // Call it with the GIL, which `work` runs without.
  template <typename Work>
  void run(const Work& work) {
    try {
      const nb::gil_scoped_release unlocked;
      work();
    } catch (const Stopped&) {
      if (!pending_) throw;
    }
    if (pending_) std::rethrow_exception(pending_);
  }

  // Calls `action` with the GIL, and holds back what it raises.
  template <typename Action>
  void call(const Action& action) {
    const nb::gil_scoped_acquire locked;
    try {
      action();
    } catch (const nb::python_error&) {
      hold_current_exception();
    }
  }

  void request_stop() { ++requests_; }

  // Calls a user's block, hook or op, with the GIL held. Python raises KeyboardInterrupt wherever
  // it happens to be, but a step cannot be saved half done. So the first one is held back, and the
  // call is made again.
  template <typename... Arguments>
  static nb::object call_within_step(nb::handle function, const Arguments&... arguments) {
    try {
      return function(arguments...);
    } catch (const nb::python_error& error) {
      if (current() == nullptr || current()->pending_ || !error.matches(PyExc_KeyboardInterrupt))
        throw;
      current()->hold_current_exception();
    }
    return function(arguments...);
  }

  void on_note(const std::string& line) override;
  void on_status(const std::string& line) override;
  int stop_requests() override;

 private:
  static PythonListener*& current();
  void hold_current_exception();

  nb::handle display_;
  PythonListener* outer_;
  std::exception_ptr pending_;
  int requests_ = 0;
  Stopwatch since_status_, since_signals_;
};

}  // namespace tapeformer::python
