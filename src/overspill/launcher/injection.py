"""Putting the interposer in front of the driver, through a folder of links and the environment."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import overspill
from overspill._base.errors import UnsupportedError
from overspill.launcher.settings import POD_ROOT, PREFIX, Settings
from overspill.memory import native, spill
from overspill.memory.space import DRIVER

REAL_DRIVER = "libcuda_real.so"
LINKS = {
    DRIVER: native.INTERPOSER,
    "libcuda.so": native.INTERPOSER,
    native.CORE: native.CORE,
    "sitecustomize.py": "launcher/sitecustomize.py",
    "_overspill_autostart.py": "launcher/autostart.py",
}
"""What else must be in the interposer's folder, and which of the package's files each is."""
GROW_AS_NEEDED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
"""JAX and TensorFlow would take most of the card at once, and it would all be pinned."""

_LINKS = PREFIX + "LINKS"
# In a process of its own, so that asking does not load the driver here. It prints its whole answer,
# since an exit status is lost where SIGCHLD is ignored.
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
    """The library that a program would load in that environment, if there is one."""
    if POD_ROOT in environment:
        raise UnsupportedError(
            "This container is paged already, as a tenant of its node's daemon. Start the program "
            "without overspill run."
        )
    command = [sys.executable, "-I", "-S", "-c", _FIND_DRIVER]
    found = subprocess.run(
        command, env=_without_us(environment), stdin=subprocess.DEVNULL, capture_output=True
    )
    answer = re.search(rb"\0(new|old) ([^\0]+)\0", found.stdout)
    if answer and answer[1] == b"old":
        raise UnsupportedError(
            "This NVIDIA driver is older than CUDA 12.5, and cannot wait for a program's work with "
            "a time limit. Use driver 555 or newer, or overspill.offload, which works from 535."
        )
    return Path(os.fsdecode(answer[2])) if answer else None


def make_links(driver: Path, libraries: Path | None = None) -> Path:
    """Return a folder from which the interposer loads. `libraries` is another build of it.

    The folder outlives the launcher, since the program's children may too.
    """
    links = {REAL_DRIVER: driver}
    for link, file in LINKS.items():
        is_rebuilt = file in (native.CORE, native.INTERPOSER)
        links[link] = (
            libraries / file if libraries and is_rebuilt else Path(native.library_path(file))
        )
    name = hashlib.sha256(b"\0".join(map(bytes, links.values()))).hexdigest()[:16]
    problems = []
    for parent in _places():
        try:
            return _link(parent, name, links)
        except OSError as error:
            problems.append(f"{parent}: {error.strerror or error}")
    raise UnsupportedError(
        f"Cannot make the links that load the interposer ({'; '.join(problems)}). Set "
        "XDG_CACHE_HOME to a folder of your own with no space, colon or dollar sign in its path."
    )


def inject(
    environment: Mapping[str, str], settings: Settings, links: Path, launcher: str
) -> dict[str, str]:
    """Return the environment of a program that runs on paged memory."""
    result = _without_us(environment) | settings.environment()
    result |= {_LINKS: str(links), PREFIX + "LAUNCHER": launcher}
    result["LD_PRELOAD"] = _joined(result.get("LD_PRELOAD"), str(links / DRIVER))
    # AddressSanitizer otherwise refuses to start behind any preloaded library.
    result["ASAN_OPTIONS"] = _joined("verify_asan_link_order=0", result.get("ASAN_OPTIONS"))
    if settings.staging:
        result["PYTHONPATH"] = _joined(str(links), result.get("PYTHONPATH"))
        result[PREFIX + "PACKAGE"] = "\n".join([overspill.__file__, *overspill.__path__])
    if settings.has_budget:
        result = GROW_AS_NEEDED | result
    return result


def _without_us(environment: Mapping[str, str]) -> dict[str, str]:
    """Under another `overspill run`, the inner one's settings replace the outer one's."""
    result = {name: value for name, value in environment.items() if not name.startswith(PREFIX)}
    if links := environment.get(_LINKS):
        for name, ours in (("LD_PRELOAD", f"{links}/{DRIVER}"), ("PYTHONPATH", links)):
            if rest := [part for part in result.pop(name, "").split(":") if part != ours]:
                result[name] = ":".join(rest)
    return result


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))


def _places() -> Iterator[Path]:
    with contextlib.suppress(RuntimeError):  # a container's user may have no home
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
