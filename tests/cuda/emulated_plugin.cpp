// The plug-in's very source, for the host's compiler.

#include "core/cuda/plugin/plugin.cu"
