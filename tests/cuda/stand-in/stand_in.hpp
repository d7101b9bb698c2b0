// A stand-in for NVIDIA's driver, for machines with no GPU. It is no model of a GPU's speed or of its
// concurrency. It aborts on misuse of a context, stream, event or range, injects errors, and puts
// off all work until something waits for it, so that missing ordering gives wrong values.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "entry.hpp"

[[noreturn]] void misuse(const char* call, const std::string& what);

// nvrtc.cpp: the C++ that an image came from; empty if that is unknown.
std::string source_of(const void* image);
// The C++ expression that names a symbol.
std::string expression_of(const std::string& symbol);
// Whether an image defines a kernel with this symbol.
bool has_kernel(const void* image, const std::string& symbol);
size_t image_size(const void* image);

// kernels.cpp: compiles a kernel for the host, and runs its threads one after another.
const Entry* compile_for_host(const std::string& source, const std::string& expression);
// Returns false if a thread trapped.
bool run_grid(const Entry& entry, Dim3 blocks, Dim3 threads, size_t shared_bytes, void** values);
