from tests.support.state_rigs import rig  # noqa: F401
