// What rendered launchers call. Each generated wrapper has a copy.

#include <dlfcn.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include <torch/csrc/inductor/aoti_runtime/utils.h>

extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**);

namespace fused_norm {

using Tensor = torch::aot_inductor::RAIIAtenTensorHandle;
using Sizes = std::initializer_list<int64_t>;

static inline void require(bool holds, const char* otherwise) {
  if (!holds) {
    throw std::runtime_error(std::string("fused-norm: ") + otherwise);
  }
}

static inline void require_aligned(int64_t remainder) {
  require(remainder == 0, "a tensor is less aligned than it was when this was compiled: pass a clone of it");
}

static inline int64_t floor_divide(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <typename Result>
static Result ask(AOTITorchError (*question)(AtenTensorHandle, Result*), AtenTensorHandle tensor) {
  Result result;
  AOTI_TORCH_ERROR_CODE_CHECK(question(tensor, &result));
  return result;
}

static inline int64_t address(AtenTensorHandle tensor) {
  return reinterpret_cast<int64_t>(ask(aoti_torch_get_data_ptr, tensor));
}

static inline Tensor empty(AtenTensorHandle like, Sizes sizes, Sizes strides, int32_t dtype) {
  AtenTensorHandle made;
  int32_t type = ask(aoti_torch_get_device_type, like), index = ask(aoti_torch_get_device_index, like);
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides.begin(), dtype, type, index, &made));
  return made;
}

static inline Tensor view(AtenTensorHandle base, Sizes sizes, Sizes strides, int64_t offset) {
  AtenTensorHandle made;
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(base, sizes.size(), sizes.begin(), strides.begin(), offset, &made));
  return made;
}

// An optional argument of an op, until the end of the statement.
template <typename Value>
static Value* given(Value&& value) {
  return &value;
}

// The kernel's library converts it to the type that it takes.
struct Number {
  Number(int64_t number) : whole(number), real(number) {}
  Number(double number) : whole(0), real(number) {}
  int64_t whole;
  double real;
};

// Its library lies within the wrapper, so that a package is one file and Inductor's cache needs only the source.
class Kernel {
 public:
  Kernel(const char* name, const char* library, size_t size) {
    Dl_info runtime;
    bool has_runtime = dladdr(dlsym(RTLD_DEFAULT, "cudaLibraryLoadData"), &runtime);
    require(has_runtime, "its kernels need a PyTorch built for CUDA 12.8 or later");
    dlopen(runtime.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);  // for the library to find it too
    const char* folder = std::getenv("TMPDIR");
    std::string path = std::string(folder && *folder ? folder : "/tmp") + "/" + name + "XXXXXX";
    std::FILE* file = fdopen(mkstemp(path.data()), "wb");
    require(file, "cannot write a kernel to the temporary folder: set TMPDIR");
    bool is_written = (std::fwrite(library, 1, size, file) == size) & (std::fclose(file) == 0);
    void* handle = is_written ? dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL) : nullptr;
    unlink(path.c_str());
    require(is_written, "the temporary folder has no room for a kernel: set TMPDIR");
    require(handle, handle ? "" : dlerror());
    launch_ = reinterpret_cast<decltype(launch_)>(dlsym(handle, "fused_norm_launch"));
  }

  void operator()(AtenTensorHandle on_its_device, std::initializer_list<Number> numbers) const {
    void* stream;
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_get_current_cuda_stream(ask(aoti_torch_get_device_index, on_its_device), &stream));
    const char* problem = launch_(numbers.begin(), numbers.size(), stream);
    require(!problem, problem);
  }

 private:
  const char* (*launch_)(const Number*, int64_t, void*);
};

}  // namespace fused_norm
