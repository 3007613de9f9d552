import ast
import os
import subprocess
import sys

import pytest

from tests.support.backends import ROOT

LAYERS = [
    *("policy", "host", "memory", "trace", "torch", "sharing"),
    *("arrays", "transfer", "plan", "simulate", "cli"),
]


def test_importing_loads_neither_pytorch_nor_the_driver():
    script = (
        "import sys, overspill, overspill.cli; assert overspill.stats().fast_bytes == 0\n"
        "assert 'torch' not in sys.modules and 'libcuda' not in open('/proc/self/maps').read()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_launcher_starts_without_what_it_seldom_needs():
    script = (
        "import sys, overspill.cli.run, overspill.launcher.run\n"
        "assert not {'numpy', 'pynvml', 'rich', 'overspill.machine.facts'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_point_one_way(layer):
    imported = {
        node.module.split(".")[1]
        for path in (ROOT / "src/overspill" / layer).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("overspill.")
    }
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_setting_up_names_everything_that_is_missing():
    environment = os.environ | {"CC": "no-such-compiler", "PYTHON": "no-such-python"}
    command = ["sh", ROOT / "scripts/setup.sh", "dev"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "no C compiler" in result.stderr
    assert "Python 3.11" in result.stderr
