"""`vsysfs detach` with a runtime folder that is full, and then deleted."""

from tests.containers.rig import has_view
from tests.rollout.looks import status_of
from tests.rollout.test_detach import detach
from tests.support.wait import wait_for


def test_it_misses_nobody_and_nobody_is_attached_again(sandbox, engine, serve, devices):
    sandbox.sh("mkdir /run/vsysfs; mount -t tmpfs -o size=8m,mode=700 small /run/vsysfs")
    daemon = serve()
    early = engine.start(devices=devices.nodes([2]))
    sandbox.sh("cat /dev/zero >/run/vsysfs/filler || true")
    late = engine.start(devices=devices.nodes([3]))

    detach(daemon, "--all")

    assert (has_view(early), has_view(late)) == (False, False)
    sandbox.sh("rm /run/vsysfs/filler")
    wait_for(lambda: not daemon.status()["problems"], "the daemon to save its state")

    sandbox.sh("rm -r /run/vsysfs/*")
    wait_for(lambda: daemon.log.count("serves") == 2, "a new worker")
    status = status_of(daemon)
    assert (status["views"], [one["pid"] for one in status["detached"]]) == ([], [early.pid, late.pid])
    daemon.stop()
    assert serve().views() == {}
    assert not has_view(early) and not has_view(late)
