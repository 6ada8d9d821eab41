"""Finds the parts of the policy that cannot work, because they name a device or a job that is not there."""

import os
from dataclasses import dataclass

from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.daemon.decider import in_thread
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import DAEMON, RETRY_SECONDS, Problems, fault
from vsysfs.daemon.ticks import next_tick

_TOPIC = "view "


@dataclass
class RefusingViews:
    _machine: Machine
    _policies: Policies
    _problems: Problems
    _topics: tuple[str, ...] = ()
    _checked: tuple[object, object] = (None, None)

    async def run(self) -> None:
        while True:
            await next_tick(RETRY_SECONDS)
            await self.check()

    async def check(self) -> None:
        """Bring the problems up to date, if the policy or the host has changed."""
        try:
            inputs = self._policies.current, self._machine.inventory
            if inputs[0] is self._checked[0] and inputs[1] is self._checked[1]:
                return
            self._checked = inputs
            found = await in_thread(self._find, "an adapter")
        except Failure:  # these failures are reported elsewhere
            return
        if self._checked is inputs:
            for topic in (*self._topics, *found):
                self._problems.set(DAEMON, topic, fault(found.get(topic)))
            self._topics = tuple(found)

    def _find(self) -> dict[str, str]:
        from vsysfs.policy.selection.decide import assign_limit, assign_view
        from vsysfs.policy.selection.limit_job import why_no_job

        policy, host, inventory = self._policies.current, self._machine.host, self._machine.inventory
        try:
            if policy.limit:
                assign_limit(policy, host, inventory, os.environ)
        except BadInput as error:
            return {_TOPIC: f"`limit` refuses every container that has a device: {describe(error)}"}
        found = {"limit's job": text} if (text := why_no_job(policy, os.environ)) else {}
        for view in policy.views:
            try:
                if not view.skip:
                    assign_view(policy, view.name, host, inventory, os.environ)
            except BadInput as error:
                found[_TOPIC + view.name] = f"view {view.name!r} refuses its containers: {describe(error)}"
        return found
