"""This module puts the interposer in front of the driver, with LD_PRELOAD and a links folder."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from overspill._base import package
from overspill._base.errors import UnsupportedError
from overspill.launcher.settings import POD_ROOT, PREFIX, LaunchSettings
from overspill.machine.selection.default import default_gpu_selection
from overspill.memory import native, spill
from overspill.memory.native import library_path
from overspill.memory.space import DRIVER

REAL_DRIVER = "libcuda_real.so"
# The links folder holds the real driver and these names, each for one of the package's files.
LINKS = {
    DRIVER: native.INTERPOSER,
    "libcuda.so": native.INTERPOSER,
    native.CORE: native.CORE,
    "sitecustomize.py": "launcher/sitecustomize.py",
    "_overspill_autostart.py": "launcher/autostart.py",
}
# JAX and TensorFlow would take most of the card at once, and all of it would be pinned.
GROW_AS_NEEDED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
LINKS_FOLDER = PREFIX + "LINKS"
# This runs in a process of its own, so that the driver is not loaded here. It prints its whole
# answer, since an exit status is lost where SIGCHLD is ignored.
_FIND_DRIVER = f"""
import ctypes, os
class Found(ctypes.Structure):
    _fields_ = [("path", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]
driver, found = ctypes.CDLL({DRIVER!r}), Found()
ctypes.CDLL(None).dladdr(driver.cuInit, ctypes.byref(found))
age = b"new" if hasattr(driver, "cuCtxRecordEvent") else b"old"
os.write(1, b"\\0%b %b\\0" % (age, os.path.abspath(found.path)))
"""


def find_driver(environment: Mapping[str, str]) -> Path | None:
    """Return the driver library that a program would load in that environment, if any."""
    if POD_ROOT in environment:
        raise UnsupportedError(
            "This container is paged already, as a tenant of its node's daemon. Start the program "
            "without overspill run."
        )
    command = [sys.executable, "-I", "-S", "-c", _FIND_DRIVER]
    found = subprocess.run(
        command, env=_without_injection(environment), stdin=subprocess.DEVNULL, capture_output=True
    )
    answer = re.search(rb"\0(new|old) ([^\0]+)\0", found.stdout)
    if answer and answer[1] == b"old":
        raise UnsupportedError(
            "This NVIDIA driver is older than CUDA 12.5, and cannot wait for a program's work with "
            "a time limit. Use driver 555 or newer, or overspill.offload, which works from 535."
        )
    return Path(os.fsdecode(answer[2])) if answer else None


def _make_links(driver: Path) -> Path:
    """Return the links folder. It outlives the launcher, since the program's children may too."""
    links = {REAL_DRIVER: driver} | {link: Path(library_path(file)) for link, file in LINKS.items()}
    name = hashlib.sha256(b"\0".join(map(bytes, links.values()))).hexdigest()[:16]
    problems = []
    for parent in _cache_folders():
        try:
            return _link(parent, name, links)
        except OSError as error:
            problems.append(f"{parent}: {error.strerror or error}")
    raise UnsupportedError(
        f"Cannot make the links that load the interposer ({'; '.join(problems)}). Set "
        "XDG_CACHE_HOME to a folder of your own with no space, colon or dollar sign in its path."
    )


def inject(
    environment: dict[str, str], settings: LaunchSettings, driver: Path, socket: str, program: str
) -> dict[str, str]:
    """Return the environment that pages a program. `socket` names the placement socket."""
    if choice := default_gpu_selection(environment, program):
        environment = environment | choice.environment
    links = _make_links(driver)
    result = _without_injection(environment) | settings.environment()
    result |= {LINKS_FOLDER: str(links), PREFIX + "LAUNCHER": socket}
    result["LD_PRELOAD"] = _joined(result.get("LD_PRELOAD"), str(links / DRIVER))
    # AddressSanitizer otherwise refuses to start behind any preloaded library.
    result["ASAN_OPTIONS"] = _joined("verify_asan_link_order=0", result.get("ASAN_OPTIONS"))
    if settings.staging:
        result["PYTHONPATH"] = _joined(str(links), result.get("PYTHONPATH"))
        result[PREFIX + "PACKAGE"] = "\n".join([str(package.__file__), *package.__path__])
    has_budget = settings.budget is not None or settings.budget_ppm is not None
    return GROW_AS_NEEDED | result if has_budget else result


def _without_injection(environment: Mapping[str, str]) -> dict[str, str]:
    """Remove what an outer `overspill run` has set, since the inner one's settings replace it."""
    result = {name: value for name, value in environment.items() if not name.startswith(PREFIX)}
    if links := environment.get(LINKS_FOLDER):
        for name, ours in (("LD_PRELOAD", f"{links}/{DRIVER}"), ("PYTHONPATH", links)):
            if rest := [part for part in result.pop(name, "").split(":") if part != ours]:
                result[name] = ":".join(rest)
    return result


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))


def _cache_folders() -> Iterator[Path]:
    with contextlib.suppress(RuntimeError):  # A container's user may have no home folder.
        yield spill.cache_folder()
    yield Path(tempfile.gettempdir(), f"overspill-{os.geteuid()}")


def _link(parent: Path, name: str, links: Mapping[str, Path]) -> Path:
    if re.search(r"[\s:$]", str(parent)):
        raise OSError("LD_PRELOAD cannot name it")
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whoever can write here chooses the code that the program runs.
    owners = {parent.lstat().st_uid, parent.stat().st_uid}
    if owners != {os.geteuid()} or parent.stat().st_mode & 0o022:
        raise OSError("another user can write to it")
    (folder := parent / f"links-{name}").mkdir(mode=0o700, exist_ok=True)
    for link, target in links.items():
        with contextlib.suppress(FileExistsError):
            (folder / link).symlink_to(target)
    return folder
