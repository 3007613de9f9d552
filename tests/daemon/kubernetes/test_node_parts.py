"""These tests cover the plugin's parts that need no daemon."""

import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

from overspill import UnsupportedError
from overspill.daemon.config import DaemonConfig
from overspill.daemon.devices import ServedDevice
from overspill.daemon.kubernetes import labels, units
from overspill.daemon.kubernetes.state_folder import ContainerAllocation, StateFolder
from overspill.daemon.requests import RequestHandler
from overspill.launcher import injection
from overspill.machine.facts import GpuFacts
from overspill.machine.live.xids import unhealthy_reason
from overspill.memory import native
from overspill.policy.quotas.division import QuotaPool
from overspill.policy.quotas.lease import UNLIMITED, QuotaUsage
from overspill.policy.quotas.time_slices import Bandwidths
from overspill.quota.messages import RejoinRequest, ResizeRequest
from tests.support.backends import ROOT
from tests.support.machines import CHIP, GIB, SUPERCHIP, facts_of, numactl, query, section, station


def labels_of(facts):
    lines = labels.feature_file(facts, 72).splitlines()
    assert all(re.fullmatch(r"overspill\.dev/[a-z-]{1,63}=[a-z0-9]{1,63}", line) for line in lines)
    return dict(line.removeprefix("overspill.dev/").split("=") for line in lines)


def test_a_pcie_cards_labels():
    facts = facts_of(query(section()))
    assert labels_of(facts) == {
        "addressing-mode": "hmm",
        "mixed-coherency": "false",
        "link-gb-per-second": "63",
        "memory-overreported-mib": "0",
        "largest-request-gib": "72",
    }
    assert labels.overreporting(facts) is None


def test_what_is_unknown_has_no_label():
    assert labels_of(facts_of(station())) == {
        "addressing-mode": "mixed",
        "mixed-coherency": "true",
        "largest-request-gib": "72",
    }


@pytest.mark.parametrize(("mode", "on_the_gpu"), [("numa", 97280), ("cdmm", 0)])
def test_numa_mode_comes_with_the_reservation_that_corrects_it(mode, on_the_gpu):
    facts = facts_of(query(SUPERCHIP, driver="615.10"), numactl(480000, on_the_gpu, *[0] * 7))
    wanted = {"memory-mode": mode, "memory-overreported-mib": str(on_the_gpu)}
    assert wanted.items() <= labels_of(facts).items()
    assert ("--system-reserved=memory=97280Mi" in str(labels.overreporting(facts))) == (
        mode == "numa"
    )


@pytest.mark.parametrize("gibibytes", [15, 24, 80, 140])
def test_pods_of_8_gib_can_take_all_that_is_advertised_and_have_their_contexts(gibibytes):
    total = gibibytes * GIB
    pool = QuotaPool(total, "lend", Bandwidths(1, 1), card=total, context=640 << 20)
    count = len(units.units_of(CHIP, pool))
    assert 0.85 * total < count * GIB <= pool.usable - -(-count // 8) * pool.context


def test_a_request_goes_to_the_fullest_gpu_where_it_fits():
    free = ["a_0", "a_1", "a_2", "b_1", "b_2", "c_0"]
    assert units.prefer(free, [], 2) == ["b_1", "b_2"]
    assert units.prefer(free, ["a_2"], 2) == ["a_2", "a_0"]
    assert units.prefer(free, ["c_0"], 2) == units.prefer(free, [], 4) == []


def test_the_emptiest_gpu_stays_so_while_a_pod_arrives():
    free = {"a": ["a_0", "a_1"], "b": ["b_2"]}
    assert units.emptiest(free, arriving=[]) == "a"
    assert units.emptiest(free, arriving=["b_0", "b_1"]) == "b"


def test_a_quota_that_was_cut_grows_back_unless_it_was_resized():
    speeds = Bandwidths(1e12, 1e10)
    device = ServedDevice(CHIP, 0, "Fake", 8 * GIB, speeds)
    device.pool = QuotaPool(8 * GIB, "lend", speeds)
    handler = RequestHandler([device], DaemonConfig(), 0.0)

    def ask(request):
        handler.handle(Mock(pid=1, user=0), request, 0.0)

    def quotas_with(booked):
        device.pool.booked = booked * GIB
        handler.decide(1.0)
        return [tenant.quota // GIB for tenant in device.pool.tenants]

    quotas_with(booked=7)
    for name in ("resized", "cut"):
        ask(
            RejoinRequest(
                name, CHIP, 3 * GIB, True, UNLIMITED, is_suspended=False, usage=QuotaUsage()
            )
        )
    assert quotas_with(booked=7) == [1, 0]
    ask(ResizeRequest("resized", "1GiB"))
    assert quotas_with(booked=5) == [1, 2]
    assert quotas_with(booked=0) == [1, 3]


def test_an_earlier_fault_is_seen_at_the_start():
    assert unhealthy_reason(GpuFacts(recovery_action="None", repair_failed=False)) is None
    assert "Reset" in unhealthy_reason(GpuFacts(recovery_action="Reset"))


def test_a_damaged_record_is_named_and_the_others_are_kept(tmp_path, caplog):
    (driver := tmp_path / "driver").touch()
    state = StateFolder(tmp_path, driver)
    state.save(kept := ContainerAllocation("a", 1, [f"{CHIP}_0000"], "bundle", "team/job/main"))
    (state.tenants / "b.json").write_text('{"id": "b", "num')
    assert list(state.load()) == [kept]
    assert len(caplog.messages) == 1
    assert "b.json is damaged" in caplog.messages[0]


def test_an_older_releases_bundle_stays_while_in_use_and_gets_the_new_driver(tmp_path):
    (driver := tmp_path / "driver").write_text("580")
    state = StateFolder(tmp_path, driver)
    older = (state.bundles / state.current_bundle).rename(state.bundles / "older")
    driver.write_text("595.45")
    state = StateFolder(tmp_path, driver)
    state.prune_bundles({"older"})
    assert (older / "libcuda_real.so").read_text() == "595.45"
    state.prune_bundles(set())
    assert [path.name for path in older.parent.iterdir()] == [state.current_bundle]


def test_the_launcher_does_not_put_one_interposer_before_another():
    with pytest.raises(UnsupportedError, match="without overspill run"):
        injection.find_driver({"_OVERSPILL_POD_ROOT": "/"})


@pytest.mark.parametrize("library", [native.CORE, native.INTERPOSER])
def test_nothing_newer_than_glibc_2_28_is_needed(library):
    """To mend a failure, see add_stub_library in CMakeLists.txt and native/core/old_glibc.c."""
    text = subprocess.check_output(["objdump", "-pT", native.library_path(library)], text=True)
    versioned = [line for line in text.splitlines() if "GLIBC_" in line]
    assert versioned
    assert [s for s in versioned if not re.search(r"GLIBC_2\.(1?\d|2[0-8])\b", s)] == []


def test_the_script_sees_that_the_fake_drivers_host_pages_are_charged(fake_driver):
    """They are shared memory. A busy group, or none, gives no answer, and never a wrong one."""
    command = [sys.executable, ROOT / "scripts/spill_accounting.py", "--size=64MiB"]
    done = subprocess.run([*command, "--driver", fake_driver], capture_output=True, text=True)
    if "Unknown" in (said := done.stdout + done.stderr):
        assert done.returncode == 1
        pytest.skip(said[said.index("Unknown") :])
    assert done.returncode == 0, said
    assert "Charged" in said
