"""Those who have asked to join, and have no answer yet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from overspill.daemon.admission import (
    Admission,
    NeverFitsError,
    OwnProblemError,
    RefusedError,
    user_name,
)
from overspill.daemon.devices import Device
from overspill.daemon.tenant_table import Caller
from overspill.quota.protocol import Error, Join, Queued

LINGERING_SECONDS = 1.5
"""How long a card may still show the memory of a tenant that has ended."""


@dataclass(slots=True)
class _Applicant:
    join: Join
    candidates: list[Device]
    since: float
    was_told: bool = False

    def may_fit_soon(self, now: float) -> bool:
        left_at = max(device.left_at for device in self.candidates)
        return now < min(left_at, self.since) + LINGERING_SECONDS


class Lobby:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._applicants: dict[Caller, _Applicant] = {}

    def __contains__(self, caller: Caller) -> bool:
        return caller in self._applicants

    def add(self, caller: Caller, join: Join, now: float) -> None:
        candidates = self._admission.candidates(join.devices)
        self._admission.quota_on(candidates[0], join.quota)
        self._applicants[caller] = _Applicant(join, candidates, now)

    def discard(self, caller: Caller) -> None:
        self._applicants.pop(caller, None)

    def names(self) -> set[str]:
        return {name for each in self._applicants.values() if (name := each.join.name)}

    def admit(self, now: float) -> Iterator[tuple[Caller, Join, Device, int]]:
        """Each must be in its pool before the next is asked for.

        Of those who wait for a device none overtakes another, so that a large quota gets in.
        """
        awaited: set[Device] = set()
        for caller, applicant in list(self._applicants.items()):
            try:
                device, quota = self._place(caller, applicant, awaited)
            except RefusedError as refusal:
                can_wait = not isinstance(refusal, NeverFitsError)
                if can_wait and applicant.join.waits:
                    if not isinstance(refusal, OwnProblemError):
                        awaited.update(applicant.candidates)
                    if not applicant.was_told:
                        applicant.was_told = True
                        caller.send(Queued(refusal.cause))
                elif not (can_wait and applicant.may_fit_soon(now)):
                    self.discard(caller)
                    caller.send(Error.of(refusal))
            else:
                self.discard(caller)
                yield caller, applicant.join, device, quota

    def _place(
        self, caller: Caller, applicant: _Applicant, awaited: set[Device]
    ) -> tuple[Device, int]:
        join, candidates = applicant.join, applicant.candidates
        placed = self._admission.place(join, caller.user, candidates)
        if not join.waits or placed[0] not in awaited:
            return placed
        if others := [device for device in candidates if device not in awaited]:
            with contextlib.suppress(RefusedError):
                return self._admission.place(join, caller.user, others)
        raise RefusedError("Others are ahead in the queue.", "")

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "name": each.join.name or each.join.program,
                "user": user_name(caller.user),
                "quota_bytes": self._admission.quota_on(each.candidates[0], each.join.quota),
                "waited_seconds": now - each.since,
            }
            for caller, each in self._applicants.items()
            if each.was_told
        ]
