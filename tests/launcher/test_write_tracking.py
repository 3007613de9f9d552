"""Which calls the interposer takes for writes to a weight, on the fake driver."""

import subprocess
import sys

import pytest

from tests.support.driver_api import MIB
from tests.support.running import script_of

CALLER = """
typedef unsigned long word;
typedef int call(word, word, word, word, word, word, word, word, word, word, word);
static call *next;
void set_next(call *function) { next = function; }
int launch(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k) {
    return next(a, b, c, d, e, f, g, h, i, j, k);
}
"""


@pytest.fixture
def libraries(tmp_path):
    """They pass a launch on, under the names by which the interposer knows PyTorch and cuBLAS."""
    for name in ("libtorch_cuda.so", "libcublas.so"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=CALLER, text=True, check=True)
    return tmp_path


def test_what_counts_as_a_write(run_on_fake, libraries):
    def program(cuda):
        import ctypes
        import sys

        from overspill.memory.interposer import interposer

        run, size = interposer(), 4 * MIB
        start = cuda.allocate(3 * size)
        weights, other = (start, start + 2 * size), start + size
        for weight in weights:
            run.ovs_run_watch(weight, size)

        def written(call):
            before = run.ovs_run_write_clock()
            call()
            return [run.ovs_run_last_write(weight, size) > before for weight in weights]

        def add(address, name, *callers):
            launch = cuda.library.cuLaunchKernel
            for caller in reversed(callers):
                library = ctypes.CDLL(f"{sys.argv[1]}/lib{caller}.so")
                library.set_next(launch)
                launch = library.launch
            cuda._kernel = cuda.make("cuModuleGetFunction", module, name)
            return written(lambda: cuda.add(address, 8, launch=launch))

        module = cuda.make("cuModuleLoadData", b"")
        neither, first, second, both = [False, False], [True, False], [False, True], [True, True]
        assert written(lambda: cuda.fill(other, size, 1)) == neither
        assert written(lambda: cuda.fill(other, size + 1, 1)) == second
        assert written(lambda: cuda.cuMemcpyAsync(other, start, 8, cuda.stream)) == neither
        assert written(lambda: cuda.cuMemcpyAsync(other - 1, other, 1, cuda.stream)) == first

        for _ in range(2):  # the second time, the kernels are known
            assert add(other, b"elementwise", "torch_cuda") == neither
            assert add(start + 64, b"elementwise", "torch_cuda") == first
            assert add(other, b"gemm", "torch_cuda", "cublas") == neither
            assert add(other, b"gemm", "cublas") == both
            assert add(other, b"triton_poi_fused_add_0") == neither
            assert add(weights[1], b"triton_poi_fused_add_0") == second
            assert add(start, b"overspill_pack") == neither
            assert add(other, b"ncclDevKernel", "torch_cuda") == both
            assert add(other, b"mine") == both
        cuda.cuModuleUnload(module)
        assert add(other, b"elementwise") == both, "its handle now names another kernel"

        graph = cuda.capture(lambda: cuda.fill(other, 8, 0))
        assert written(lambda: cuda.cuGraphLaunch(graph, cuda.stream)) == both
        assert not run.ovs_run_trust_launches(True)
        assert add(other, b"mine") == neither
        assert add(start + 8, b"mine") == first
        assert written(lambda: cuda.cuGraphLaunch(graph, cuda.stream)) == neither
        assert run.ovs_run_trust_launches(False)
        newer = ctypes.c_void_p()
        cuda.cuGetProcAddress_v2(b"cuLaunchKernel", ctypes.byref(newer), 99000, 0, 0)
        launch = ctypes.CFUNCTYPE(ctypes.c_int)(newer.value)
        assert written(lambda: cuda.add(other, 8, launch=launch)) == both

    outcome = run_on_fake([*script_of(program), libraries], "--budget", "4MiB", policy="still")
    assert outcome.remarks["unknown_write"]["count"] == 9
    assert "from outside PyTorch could have written" in outcome.stderr


def test_memory_with_a_second_mapping_may_be_written_at_any_time(run_on_fake):
    def program(cuda):
        from overspill.memory.interposer import interposer

        run, size, any_time = interposer(), 2 * MIB, (1 << 64) - 1
        start, handle = cuda.make("cuMemAddressReserve", 2 * size, 0, 0, 0), cuda.create(size)
        cuda.map(start, size, handle)
        run.ovs_run_watch(start, size)
        assert run.ovs_run_last_write(start, size) < any_time
        cuda.map(start + size, size, handle)
        assert run.ovs_run_last_write(start, size) == any_time
        run.ovs_run_watch(start, size)
        assert run.ovs_run_last_write(start, size) == any_time

    run_on_fake(program, policy="still")


def test_a_changed_private_call_means_plain_paging(run_on_fake):
    script = (
        "import sys, torch\n"
        "torch.cuda.current_device = lambda: 0\n"
        "torch._C._DispatchModule.impl = lambda *_, **__: None\n"
        "sys.modules['_overspill_autostart']._start()\n"
        "from overspill.torch.weights import operators\n"
        "assert not operators.gemm_overrides('cuda').is_applied"
    )
    outcome = run_on_fake([sys.executable, "-c", script])
    assert "will not be staged (kernels cannot be overridden)" in outcome.stderr
