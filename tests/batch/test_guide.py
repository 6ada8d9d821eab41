"""Follows docs/batch.md from the policy to backing out, and compares what each command prints."""

import re
import shlex
from pathlib import Path

from tests.batch.site import slurm_site
from tests.support.daemon import Daemon

GUIDE = (Path(__file__).parents[2] / "docs/batch.md").read_text()
POLICY = "/etc/vsysfs/policy.yaml"


def commands():
    """Yield each command of the guide, with a pattern for its output. `...` stands for any text."""
    for block in re.findall(r"```console\n(.*?)```", GUIDE, re.DOTALL):
        for command, output in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n)*)", block, re.MULTILINE):
            yield command, ".*".join(re.escape(" ".join(part.split())) for part in output.split("..."))


def follow(site, command):
    """Run a command. The sandbox has no systemd, so this does what that would."""
    match shlex.split(command):
        case ["sudo", "journalctl", "-u", "vsysfs", "--grep", text]:
            return "\n".join(line for line in site.daemon.log.splitlines() if text in line)
        case ["sudo", "systemctl", "reload", "vsysfs"]:
            assert "reloaded" in site.daemon.reload("")
        case ["sudo", "systemctl", "stop", "vsysfs"]:
            assert site.daemon.stop() == 0
        case ["sudo", "vsysfs", "check", *_] as argv:
            result = site.sandbox.run([*argv[1:], "--host", site.host])
            assert " 0 warnings" in result.stdout
        case ["sudo", "vsysfs", "install", *_] as argv:
            site.sandbox.run(argv[1:])
            site.daemon = Daemon(site.sandbox, "--policy", POLICY, host=site.host)
        case ["sudo", *argv]:
            return site.sandbox.run(argv).stdout
        case argv:
            output = site.run(*argv).stdout
            site.wait_until_idle()
            return output
    return ""


def test_the_guide(tmp_path, tmp_path_factory, h100, h100_inventory):
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(tmp_path, h100, h100_inventory, constrain=True) as site:
        site.daemon.stop()
        site.sandbox.run(["vsysfs", "uninstall", "slurm"])
        policy = re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1]
        site.sandbox.sh(f"mkdir -p /etc/vsysfs; cat >{POLICY}", input=policy)
        steps = list(commands())
        assert len(steps) > 10
        for command, expected in steps:
            output = " ".join(follow(site, command).split())
            assert re.fullmatch(expected, output), f"{command} printed: {output}"
