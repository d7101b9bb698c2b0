//! Kernels in C++ for OpenCL, of the same shape as those in `mod.rs`.

use vaddr::Device;

use crate::kernel_forms::{PARAMS, assert_adds, body};

pub const OPTIONS: &str = "-cl-std=CLC++";

pub fn assert_cpp_works(device: &Device) {
    let library = "template <class T> T same(T v) { return v; }
        namespace ops { constexpr int zero = 0; int k(int a) { return a; } }
        class Counter {
          private: int count;
          public: Counter(int start) : count(start) {}
          int k() const { return count; }
          int operator-(int by) const { return count - by; }
        };
        typedef global int *const Output;
        // There are no trigraphs in C++17??/
        #define THOUSAND 1'000\n";
    let body =
        body("same<int>(ops::zero) + ops::k(0) + Counter(0).k() + (Counter(THOUSAND) - 1000)");
    for kernel in [
        format!("kernel void k({PARAMS}) {body}"),
        format!("kernel void k(global const int x[], global int *const y) {body}"),
        format!("kernel void k(constant int *x, Output y) {body}"),
        format!(
            "#if __OPENCL_CPP_VERSION__\n#define MAKE(n) kernel void n({PARAMS}) {body}\n#endif\nMAKE(k)"
        ),
    ] {
        assert_adds(device, &format!("{library}{kernel}"), &format!("{OPTIONS} -w"));
    }
}
