from tests.support.daemons import gated, machine, machine_of, on_cpu, on_fake  # noqa: F401
