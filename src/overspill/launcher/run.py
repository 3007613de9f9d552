"""`overspill run`: start a program behind the interposer, and place its pages until it ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from overspill.launcher import injection
from overspill.launcher.child import Child, original_environment
from overspill.launcher.report import Report
from overspill.launcher.server import Policy, Server
from overspill.launcher.settings import Settings
from overspill.machine.selection.default import default_choice
from overspill.policy.paging.heat import HeatPolicy
from overspill.quota.tenancy import Application


class StartError(OSError):
    """The program itself could not be started."""


def launch(
    command: Sequence[str],
    settings: Settings,
    application: Application | None = None,
    make_policy: Callable[[], Policy] = HeatPolicy,
    libraries: Path | None = None,
    tracing: Mapping[str, str] | None = None,
) -> Report:
    """This takes over the process's signals and standard input and output, for good.

    `tracing` is the environment that makes the program keep a journal.
    """
    environment = original_environment()
    driver = injection.find_driver(environment)
    tenancy = application and application.submit(command[0], settings, environment, bool(driver))
    with tenancy or nullcontext():
        server, leased = Server(make_policy), tenancy.environment() if tenancy else {}
        if driver is not None:
            if choice := default_choice(environment | leased, command[0]):
                environment = {**environment, **choice.environment}
            links = injection.make_links(driver, libraries)
            environment = injection.inject(environment, settings, links, server.name)
        try:
            child = Child(command, {**environment, **leased, **(tracing or {})})
        except OSError as error:
            raise StartError(error.errno, error.strerror) from None
        server.start()
        exit_code = child.wait()
        server.stop()
    report = Report.of(command, exit_code, driver is not None, server.processes)
    return replace(report, tenant=tenancy.name if tenancy else None)
