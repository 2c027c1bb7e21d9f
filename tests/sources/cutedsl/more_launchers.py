"""Launchers for what `cutlass_call` offers beyond plain tensors."""

import cutlass
from cutlass import cute
from cutlass.cute import experimental

from tests.sources.cutedsl.launchers import scale


def _over_elements(kernel, tensor, stream):
    kernel.launch(grid=(cute.ceil_div(cute.size(tensor), 128), 1, 1), block=(128, 1, 1), stream=stream)


def _index():
    return cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]


@cute.kernel
def _add(terms, out: cute.Tensor, offset: cutlass.Float32):
    at = _index()
    if at < cute.size(out):
        total = offset
        for term in terms:
            total += cutlass.Float32(term[at])
        out[at] = total


def add(stream, *tensors, offset=0.0):
    _over_elements(_add(tensors[:-1], tensors[-1], cutlass.Float32(offset)), tensors[-1], stream)


def add_trees(stream, pair, named, absent, outputs):
    assert absent is None and outputs["none"] is None
    add(stream, *pair, named["z"], outputs["all"])
    add(stream, pair[1], named["a"], outputs["some"])


def add_to_state(stream, x, state, *outputs):
    """The state's total is aliased. By a path, its copy is an output too."""
    for output in outputs:
        assert output["total"] is None
        add(stream, x, output["copy"])
    add(stream, x, state["total"], state["total"])


def add_scalar(stream, x, offset, out):
    add(stream, x, out, offset=offset)


def copy_from_pointer(stream, pointer, out):
    assert isinstance(pointer, cute.Pointer)
    scale(stream, cute.make_tensor(pointer, out.layout), out, factor=1.0)


def add_with_size_one(stream, x, y, out):
    """For vmap's `expand_dims`: a static tensor's stride is 0 where its size is 1."""
    assert cute.rank(out) == 2
    add(
        stream,
        *(cute.make_tensor(each.iterator, cute.make_layout(out.shape, stride=each.stride)) for each in (x, y)),
        out,
    )


def repeat_twice(stream, x, out):
    add(stream, cute.make_tensor(x.iterator, cute.make_layout((cute.size(x), 2), stride=(1, 0))), out)


def do_nothing(stream, *tensors):
    pass


def copy_bytes(stream, x, out, *, types):
    """It ignores the strides, so its result shows how a tensor lies in memory."""
    assert (x.element_type.__name__, out.element_type.__name__) == types
    flat = cute.make_layout(cute.size(out) * out.element_type.width // 8)
    views = (cute.make_tensor(cute.recast_ptr(each.iterator, dtype=cutlass.Uint8), flat) for each in (x, out))
    scale(stream, *views, factor=cutlass.Uint8(1))


@cute.kernel
def _scatter_tiles(x: cute.Tensor, starts: cute.Tensor, out: cute.Tensor):
    layout = cute.make_layout((8, 32), stride=(32, 1))
    tile = experimental.allocate(cutlass.Float32, cutlass.AddressSpace.smem, layout, alignment=128)
    column, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    for row in cutlass.range_constexpr(8):
        tile[row, column] = x[8 * block + row, column]
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    target = experimental.tma_update(cute.make_tensor((out.iterator + starts[block] * 32).align(128), layout))
    experimental.tma_store(tile, target, cta_v_map=cute.make_identity_layout((8, 32)))
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)


def scatter_tiles(stream, x, starts, out):
    """Its tensor map changes on the device, so the compiler wants a workspace."""
    _scatter_tiles(x, starts, out).launch(grid=(starts.shape[0], 1, 1), block=(32, 1, 1), stream=stream)


@experimental.kernel
def _negate(x: cute.Tensor, out: cute.Tensor):
    at = _index()
    if at < cute.size(x):
        out[at] = -x[at]


@experimental.jit
def negate_experimentally(stream, x: cute.Tensor, out: cute.Tensor):
    _over_elements(_negate(x, out), out, stream)
