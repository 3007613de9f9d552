"""This module starts a program behind the interposer, and places its pages until it ends."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from overspill.launcher import injection
from overspill.launcher.child import ChildProcess, original_environment
from overspill.launcher.server import PlacementServer, listen
from overspill.launcher.settings import LaunchSettings
from overspill.launcher.stats import ProcessStats, RunStats
from overspill.quota.tenancy import TenantOptions


def launch(
    command: Sequence[str],
    settings: LaunchSettings,
    tenant_options: TenantOptions | None,
    tracing: Mapping[str, str],
) -> RunStats:
    """Run a command to its end. This takes over our signals and standard streams for good.

    `tracing` holds the environment variables that make the program write a trace journal.
    """
    environment = original_environment()
    driver = injection.find_driver(environment)
    tenancy = tenant_options and tenant_options.join(
        command[0], settings, environment, bool(driver)
    )
    processes: list[ProcessStats] = []
    with tenancy or nullcontext():
        listener, name = listen()
        leased = tenancy.environment() if tenancy else {}
        if driver is not None:
            environment = injection.inject(environment | leased, settings, driver, name, command[0])
        child = ChildProcess(command, {**environment, **leased, **tracing})
        server = PlacementServer(listener, processes.append)
        server.start()
        exit_code = child.wait()
        server.stop()
    stats, tenant = [each.as_json() for each in processes], tenancy.name if tenancy else None
    return RunStats(list(command), exit_code, bool(driver), stats, tenant)
