import os
import subprocess
import sys

from tests.support.backends import ROOT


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


def test_setting_up_names_everything_that_is_missing():
    environment = os.environ | {"CC": "no-such-compiler", "PYTHON": "no-such-python"}
    command = ["sh", ROOT / "scripts/setup.sh", "dev"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "no C compiler" in result.stderr
    assert "Python 3.11" in result.stderr
