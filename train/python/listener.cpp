#include "train/python/listener.h"

#include <utility>

#include "train/python/convert.h"

namespace tapeformer::python {

SharedPyObject::SharedPyObject(nb::handle object)
    : object_(object.inc_ref().ptr(), [](PyObject* last) {
        if (!nb::is_alive()) return;  // the interpreter has ended, and took the object with it
        const nb::gil_scoped_acquire locked;
        nb::handle(last).dec_ref();
      }) {}

PythonListener::PythonListener(nb::handle display)
    : display_(display), outer_(std::exchange(current(), this)) {}

PythonListener::~PythonListener() { current() = outer_; }

PythonListener*& PythonListener::current() {
  thread_local PythonListener* listener = nullptr;
  return listener;
}

void PythonListener::hold_current_exception() {
  if (!pending_) pending_ = std::current_exception();
  request_stop();
}

void PythonListener::on_note(const std::string& line) {
  call([&] { display_.attr("note")(text_of(line)); });
}

// Taking the GIL can mean waiting for another thread, so this and the next do it only now and then.
void PythonListener::on_status(const std::string& line) {
  if (since_status_.seconds() < 0.1) return;
  call([&] { display_.attr("status")(text_of(line)); });
  since_status_ = {};
}

int PythonListener::stop_requests() {
  if (since_signals_.seconds() > 0.1) {
    call([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    since_signals_ = {};
  }
  return requests_;
}

}  // namespace tapeformer::python
