"""These tests hold the wire format to the lines that release 0.1.0 wrote."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from overspill.policy.quotas.lease import Grant, QuotaUsage
from overspill.quota import messages

RELEASED = Path(__file__).with_name("messages-0.1.0.jsonl").read_bytes().splitlines(keepends=True)
USAGE, GRANT = QuotaUsage(*range(1, 17)), Grant(*range(1, 11))
MESSAGES = [
    messages.JoinRequest(),
    messages.JoinRequest("é\n", "\udcff.py", "8GiB", ["0", "cpu"], False, True, 5),
    messages.RejoinRequest("job", "cpu", 1, True, 2, False, USAGE),
    messages.UsageReport(USAGE, [7, 8], True, False),
    messages.StatusRequest(),
    messages.SuspendRequest("job"),
    messages.ResumeRequest("job"),
    messages.ResizeRequest("job", "25%"),
    messages.AdmittedReply("job", "cpu", 2, 1),
    messages.QueuedReply("wait"),
    messages.GrantReply(GRANT, 1, True),
    messages.DoneReply("done"),
    messages.StatusReply({"policy": "lend", "queue": [{"waited_seconds": 0.5}]}),
    messages.ErrorReply("no_room", "full"),
]
KINDS = messages.REQUESTS | messages.REPLIES


def report_with(usage):
    fields = {"usage": usage, "pids": [], "has_started": True, "is_silent": False, "later": 1}
    return messages.decode(json.dumps({"version": 1, "type": "report"} | fields).encode(), KINDS)


@pytest.mark.parametrize(("line", "message"), list(zip(RELEASED, MESSAGES, strict=True)))
def test_a_message_has_the_bytes_that_the_release_wrote(line, message):
    assert messages.decode(line, KINDS) == message
    assert messages.encode(message) == line


def test_every_kind_of_message_has_a_released_line():
    assert {type(message) for message in MESSAGES} == set(KINDS.values())


def test_another_release_may_add_or_lack_a_figure():
    assert report_with({"resident": 4, "later": "anything"}).usage._asdict() == (
        QuotaUsage(resident=4)._asdict()
    )


@pytest.mark.parametrize("usage", [[1, 2], None, *({"asks": v} for v in (-1, 1 << 63, True, 1.0))])
def test_a_usage_must_be_an_object_of_whole_numbers_in_range(usage):
    with pytest.raises(messages.ProtocolError, match="report is malformed"):
        report_with(usage)


def test_what_a_paged_program_imports_needs_no_msgspec():
    script = "import sys; sys.modules['msgspec'] = None; import overspill.quota.tenancy as tenancy"
    script += "; assert tenancy.TenantOptions().open_lease('cpu') is None"
    subprocess.run([sys.executable, "-c", script], check=True)
