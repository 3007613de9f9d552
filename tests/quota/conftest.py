from tests.support.daemons import machine_of, on_cpu, on_fake  # noqa: F401
