"""One op in PyTorch: eager, with a gradient, under vmap and compiled."""

import torch

import cubind as cb

module = cb.Module(r"""
__global__ void multiply(const float* x, const float* y, float* out, long long n) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) out[i] = x[i] * y[i];
}""")


@cb.op(outputs=lambda x, y: x, reference=lambda x, y: x * y, signature="..., ... -> ...")
def times(plan, x, y, out):
    plan.launch(module["multiply"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, y, out, x.size))


times.defvjp(lambda x, y: (times(x, y), (x, y)), lambda xy, g: (times(g, xy[1]), times(g, xy[0])))


def loss(x):
    return times(x, x).sum()


x = torch.arange(5.0, device="cuda" if torch.cuda.is_available() else "cpu")
assert torch.equal(times(x, x), x * x)
assert torch.equal(torch.vmap(torch.func.grad(loss))(x), 2 * x)

torch.compile(loss, fullgraph=True)(x.requires_grad_()).backward()
assert torch.equal(x.grad, 2 * x)
print(x.grad)
