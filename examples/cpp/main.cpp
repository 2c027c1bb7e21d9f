// cubind with no Python: a kernel of our own, a library op, and any Plan that is named on the command line.
#include <cubind/cubind.h>

#include <iostream>

namespace cb = cubind;

namespace {

constexpr int kDevice = 0;
constexpr cb::Stream kStream = nullptr;  // Any cudaStream_t will do.

cb::Plan plan_scale(const cb::Spec& spec, double factor) {
  const cb::Module module({.text = R"(
    template <class T> __global__ void scale(const T* x, T* out, long long n, float factor) {
      long long i = blockIdx.x * 256ll + threadIdx.x;
      if (i < n) out[i] = x[i] * factor;
    })"});
  cb::Plan plan("scale");
  const cb::Buffer& x = plan.add_input("x", spec);
  const cb::Buffer& out = plan.add_output("out", spec);
  plan.launch({.kernel = module.compile("scale<float>", cb::device_info(kDevice).arch).kernel(),
               .grid = {cb::ceil_div(x.size(), 256)},
               .block = {256},
               .args = {x, out, x.size(), factor}});
  return plan;
}

void print_first(const std::string& label, const cb::DeviceArray& array) {
  std::vector<float> host(array.bytes() / sizeof(float));
  array.download(std::as_writable_bytes(std::span(host)));
  std::cout << label << ": " << host.at(0) << "\n";
}

}  // namespace

int main(int count, char** arguments) try {
  const cb::Spec spec{{4, 64}, cb::DType::kFloat32};
  const std::vector<float> threes(256, 3);
  const cb::DeviceArray x(spec, kDevice);
  const cb::DeviceArray y(spec, kDevice);
  x.upload(std::as_bytes(std::span(threes)));

  const cb::Executable scale(plan_scale(spec, 2));
  scale.launch(kDevice, kStream, {x, y});
  print_first("scaled", y);

  const cb::Operation quantize = cb::mxfp8::quantize(spec);
  const cb::DeviceArray data(quantize.outputs()[0].spec, kDevice);
  const cb::DeviceArray scales(quantize.outputs()[1].spec, kDevice);
  const cb::Operation dequantize = cb::mxfp8::dequantize(quantize.outputs()[0].spec, quantize.outputs()[1].spec);
  cb::Executable(quantize.plan(kDevice)).launch(kDevice, kStream, {x, data, scales});
  cb::Executable(dequantize.plan(kDevice)).launch(kDevice, kStream, {data, scales, y});
  print_first("through MXFP8", y);

  if (count > 1) {
    const cb::Executable saved(cb::load_plan(arguments[1]));
    saved.launch(kDevice, kStream, {x, y});
    print_first("saved " + saved.plan().name(), y);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
