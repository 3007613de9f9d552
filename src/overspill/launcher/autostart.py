"""This module starts the weight planner in a PyTorch program, once something spills.

The program's Python loads this file by itself, and need not have Overspill installed. It waits for
PyTorch to be imported, then for CUDA to start, then for a spill, then for a model to be called.
Since it runs before `overspill.torch.compat` can be imported, it probes its own private names.
"""

import itertools
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every Python that starts.
if TYPE_CHECKING:
    from collections.abc import Callable


def watch_for_pytorch() -> None:
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    """This finder finds nothing. It only notices the first import that follows `torch.cuda`."""

    def find_spec(self, *_: object, **__: object) -> None:
        at_cuda_start = getattr(sys.modules.get("torch.cuda"), "_lazy_call", None)
        if at_cuda_start is not None and "torch.cuda.memory" in sys.modules:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            at_cuda_start(_watch_for_spill)


def _watch_for_spill() -> None:
    import ctypes
    from importlib.machinery import BuiltinImporter
    from importlib.util import module_from_spec

    wait = getattr(ctypes.CDLL("libcuda.so.1"), "ovs_run_wait_for_spill", None)
    # This is a fresh copy of the module, since gevent makes the usual one start greenlets.
    threads = BuiltinImporter.find_spec("_thread")
    if wait is not None and threads is not None:  # Otherwise no interposer is in this process.
        module_from_spec(threads).start_new_thread(_start_at_next_call, (wait,))


def _start_at_next_call(wait_for_spill: "Callable[[], object]") -> None:
    """Hook the next model call, since overriding kernels from another thread would be unsafe."""
    wait_for_spill()
    torch = sys.modules["torch"]
    # Code that torch.compile generates calls no module, but it sets the device each time.
    targets = ((torch.nn.Module, "_call_impl"), (torch.cuda, "set_device"))
    originals = {target: getattr(*target) for target in targets if hasattr(*target)}
    calls = itertools.count()

    def hooked(original: "Callable[..., object]") -> "Callable[..., object]":
        def call(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_compiling() and next(calls) == 0:
                for target, function in originals.items():
                    setattr(*target, function)
                _start()
            return original(*args, **kwargs)

        return call

    for target, function in originals.items():
        setattr(*target, hooked(function))


def _start() -> None:
    try:
        _import_the_launchers_package()
        from overspill.torch.weights import discovery

        discovery.start(on_stop=_watch_for_spill)
    except Exception as error:  # Whatever failed, the program can go on without staging.
        print(
            f"overspill: weights will not be staged ({error}). Results are the same, but long "
            "prompts and large batches are much slower.",
            file=sys.stderr,
        )


def _import_the_launchers_package() -> None:
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    origin, *folders = os.environ["_OVERSPILL_PACKAGE"].split("\n")
    if (own := find_spec("overspill")) is not None and own.origin is not None:
        if os.path.realpath(own.origin) != os.path.realpath(origin):
            raise ImportError("this Python has another Overspill: use its `overspill run`")
        return
    spec = spec_from_file_location("overspill", origin, submodule_search_locations=folders)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(sys.modules.setdefault("overspill", module_from_spec(spec)))
