"""Other libraries use an array with no copy."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import overspill
from tests.support.array_rigs import PAGE

NODE = np.dtype([("left", np.uint64), ("right", np.uint64), ("value", np.int64)])


@pytest.fixture
def space(device):
    with overspill.Space(4 * PAGE, device=device) as space:
        yield space


@pytest.fixture
def gpu_space():
    with overspill.Space(4 * PAGE, device="cuda") as space:
        yield space


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
)
def test_pytorch_shares_a_slice_through_dlpack(space, dtype):
    array = space.array((6, 8), dtype)
    tensor = torch.from_dlpack(array[1::2, 3:])
    assert (tensor.dtype, str(tensor.device)) == (dtype, space.device)
    assert (tensor.data_ptr(), tensor.stride()) == (array[1, 3].address, (16, 1))
    tensor.copy_(torch.ones(3, 5).to(dtype))
    assert np.argwhere(array.numpy()).tolist() == [[r, c] for r in (1, 3, 5) for c in range(3, 8)]


def test_a_tensor_outlives_its_array_and_its_space(device):
    with overspill.Space(PAGE, device=device) as space:
        tensor = torch.from_dlpack(space.array(PAGE, "int32", name="a"))
    del space
    gc.collect()
    assert (tensor + 1).sum() == PAGE


def test_a_matmul_swept_at_four_times_the_budget_has_the_same_bits(space):
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(32768, 256, generator=generator)
    right = torch.randn(256, 64, generator=generator).to(space.device)
    array = space.array(left.shape, left.dtype)
    array.numpy()[:] = left.numpy()
    swept = [torch.from_dlpack(chunk) @ right for chunk in array.chunks(512, writes=False)]
    expected = [rows @ right for rows in left.to(space.device).split(512)]
    assert torch.equal(torch.cat(swept), torch.cat(expected))


def test_numpy_converts_an_array(space):
    array = space.array(4, "int32")
    np.asarray(array)[1] = 5
    assert np.array(array, dtype=float).tolist() == [0, 5, 0, 0]
    assert not np.shares_memory(np.array(array), array.numpy())


def test_what_dlpack_cannot_do_is_refused(space):
    with pytest.raises(BufferError, match=r"a.view\('uint8'\)"):
        space.array(4, NODE).__dlpack__()
    with pytest.raises(BufferError, match="as it is"):
        space.array(4, "int8").__dlpack__(copy=True)


@pytest.mark.gpu
def test_a_tensor_that_lies_in_both_tiers_is_copied_to_the_cpu(gpu_space):
    tensor = torch.as_tensor(gpu_space.array(4 * PAGE, "int32"), device="cuda")
    tensor.copy_(expected := torch.arange(4 * PAGE, dtype=torch.int32))
    assert torch.equal(tensor.cpu(), expected)
    assert torch.equal(tensor.clone().cpu(), expected)


@pytest.mark.gpu
def test_a_sweep_follows_pytorchs_current_stream(gpu_space):
    array = gpu_space.array((64, PAGE // 16), "float32")
    with torch.cuda.stream(torch.cuda.Stream()):
        for chunk in array.chunks(2):
            torch.cuda._sleep(1_000_000)
            torch.from_dlpack(chunk).add_(chunk.start)
    assert (np.arange(64) // 2 * 2 == array.numpy().T).all()


@pytest.mark.gpu
def test_a_copy_follows_and_precedes_pytorchs_work(gpu_space):
    array, back = gpu_space.array(4 * PAGE, "bfloat16"), torch.zeros(4 * PAGE).bfloat16().cuda()
    torch.cuda._sleep(50_000_000)
    overspill.copy(array, torch.ones_like(back))
    overspill.copy(back, array)
    assert back.all()


@pytest.mark.gpu
def test_cupy_shares_an_array_both_ways(gpu_space, cupy):
    array = gpu_space.array((8, PAGE), "uint8")
    for view in (cupy.asarray(array), cupy.from_dlpack(array)):
        assert view.data.ptr == array.address
        view += 1
    with cupy.cuda.Stream(non_blocking=True):
        for chunk in array.reshape(64, -1).chunks(2):
            cupy.asarray(chunk)[...] += 1
    assert (array.numpy() == 3).all()


@pytest.mark.gpu
def test_a_numba_kernel_takes_an_array(gpu_space, monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # Older Numbas wrap it.
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def count(values):
        values[cuda.grid(1)] = cuda.grid(1)

    array = gpu_space.array(4 * PAGE, "int32")
    with gpu_space.use(writes=array):
        count[array.size // 256, 256](array)
    assert (array.numpy() == np.arange(array.size)).all()


@pytest.mark.gpu
def test_a_kernel_walks_a_tree_of_pointers_that_the_cpu_built(gpu_space, cupy):
    count = (1 << 20) - 1
    nodes, total = gpu_space.array(count, NODE), cupy.zeros(1, np.int64)
    view, inner = nodes.numpy(), np.arange(count // 2, dtype=np.uint64)
    view["left"][: count // 2] = nodes.address + (2 * inner + 1) * NODE.itemsize
    view["right"][: count // 2] = nodes.address + (2 * inner + 2) * NODE.itemsize
    view["value"] = np.arange(count)
    del view
    nodes[: count // 4].prefetch()
    source = """
    struct Node { Node *left, *right; long long value; };
    extern "C" __global__ void walk(Node *node, unsigned long long *total) {
        unsigned path = blockIdx.x * blockDim.x + threadIdx.x;
        for (; node->left; path >>= 1) node = path & 1 ? node->right : node->left;
        atomicAdd(total, node->value);
    }"""
    cupy.RawKernel(source, "walk")((2048,), (256,), (np.uint64(nodes.address), total))
    assert int(total[0]) == sum(range(count // 2, count))


@pytest.mark.gpu
@pytest.mark.parametrize("reader", ["stream", "new stream", "graph", "new graph", "copy", "thread"])
def test_whatever_follows_a_prefetch_sees_its_last_bytes(reader, cupy):
    """A gibibyte takes the link far longer than a launch takes the host."""
    with overspill.Space("2GiB", device="cuda") as space:
        array = space.array(1 << 28, "int32")
        tail, side = torch.from_dlpack(array)[-1024:], torch.cuda.Stream()
        seen, pinned = torch.zeros_like(tail), torch.zeros_like(tail, device="cpu").pin_memory()

        def read(stream=side):
            with torch.cuda.stream(stream):
                torch.add(tail, 0, out=seen)

        def capture():
            with torch.cuda.stream(side):  # torch.cuda.graph would wait for the GPU.
                (graph := torch.cuda.CUDAGraph()).capture_begin()
                read()
                graph.capture_end()
            return graph

        read()
        earlier = capture()
        for value in range(1, 4):
            array[-1024:].numpy()[:] = value
            array.prefetch("host")
            array.prefetch()
            if reader == "new stream":
                read(torch.cuda.ExternalStream((own := cupy.cuda.Stream(non_blocking=True)).ptr))
                own.synchronize()
            elif reader.endswith("graph"):
                graph = earlier if reader == "graph" else capture()
                with torch.cuda.stream(side):
                    graph.replay()
            elif reader == "copy":
                with torch.cuda.stream(side):
                    seen.copy_(pinned.copy_(tail, non_blocking=True), non_blocking=True)
            elif reader == "thread":
                with ThreadPoolExecutor() as pool:
                    pool.submit(read).result()
            else:
                read()
            torch.cuda.synchronize()
            assert seen.unique().tolist() == [value]
