"""This module implements `overspill.enable`, with which a process is its own launcher."""

import ctypes
import os
import sys
from contextlib import ExitStack

from overspill._base.errors import OverspillError, warn
from overspill.launcher import autostart, injection
from overspill.launcher.server import PlacementServer, listen
from overspill.launcher.settings import LaunchSettings
from overspill.memory.space import DRIVER
from overspill.quota.tenancy import TenantOptions

_FRAMEWORKS = ("torch", "cupy", "jax", "numba", "triton", "tensorflow")
_enabled: tuple[LaunchSettings, TenantOptions] | None = None
_for_life = ExitStack()  # This keeps a tenancy open until the process ends.


def enable_here(settings: LaunchSettings, tenant_options: TenantOptions) -> None:
    global _enabled
    if (asked := (settings, tenant_options)) == _enabled or _is_paged_already():
        return
    driver, tenancy = injection.find_driver(os.environ), None
    if tenant_options.needs_daemon:
        tenancy = tenant_options.join(sys.argv[0], settings, os.environ, driver is not None)
    if driver is None and tenancy is None:
        warn("There is no NVIDIA driver here, so overspill.enable has nothing to page.")
        return
    with ExitStack() as on_failure:
        leased = on_failure.enter_context(tenancy).environment() if tenancy else {}
        if driver is not None:
            listener, name = listen()
            paged = injection.inject(os.environ | leased, settings, driver, name, sys.executable)
            os.environ.update(paged | leased)
            PlacementServer(listener).start()
            ctypes.CDLL(f"{paged[injection.LINKS_FOLDER]}/{DRIVER}", os.RTLD_NOW | os.RTLD_GLOBAL)
            if settings.staging:
                autostart.watch_for_pytorch()
        os.environ.update(leased)
        _for_life.push(on_failure.pop_all())
    _enabled = asked


def _is_paged_already() -> bool:
    """Return whether the interposer is loaded already, and raise if it is too late to load it."""
    if _enabled is not None:
        raise OverspillError(
            "overspill.enable was already called with other settings, and they last for the life "
            "of the process. Restart it (in a notebook, the kernel) to change them."
        )
    try:
        driver = ctypes.CDLL(DRIVER, os.RTLD_NOW | os.RTLD_NOLOAD)
    except OSError:
        return False
    if hasattr(driver, "ovs_run_device_stats"):
        warn(
            "This process is paged already, by overspill run or by its parent. Those settings "
            "stay, and overspill.enable does nothing."
        )
        return True
    suspects = [name for name in _FRAMEWORKS if name in sys.modules]
    raise OverspillError(
        "It is too late for overspill.enable: the CUDA driver is already loaded"
        + (f", most likely by importing {suspects[0]}" if suspects else "")
        + ". Restart the process (in a notebook, the kernel), and call overspill.enable before "
        "importing anything that uses CUDA."
    )
