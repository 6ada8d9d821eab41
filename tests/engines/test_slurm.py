"""What `install slurm` does to a machine's files. tests/batch runs the plugin."""

import functools
import sys

import pytest

from tests.support.needs import need_tool
from vsysfs.base.errors import BadInput, Failure
from vsysfs.engines import slurm
from vsysfs.engines.install import installer_for
from vsysfs.report.doctor.service import engine_states

PLUGSTACK = "/etc/slurm/plugstack.conf"
LINE = f"{slurm.INCLUDE}\n"
PLUGIN_LINE = f"optional {slurm.PLUGIN} runtime-dir=/run/vsysfs on-error=skip # from {sys.executable}\n"
PYXIS = "# kept\r\ninclude /etc/slurm/plugstack.conf.d/*"


compile_once = functools.cache(slurm.compiled_plugin)


@pytest.fixture
def node(machine, monkeypatch):
    need_tool("cc")
    monkeypatch.setattr(slurm, "compiled_plugin", compile_once)
    monkeypatch.delenv("SLURM_CONF", raising=False)
    machine.write(
        {"/usr/sbin/slurmd": "GLIBC_2.17\x0024.05.3\x00", "/etc/slurm/slurm.conf": "ClusterName=a\n"}
    )
    return machine


def install(node, dry_run=False, **options):
    installer = installer_for("slurm", node.root, dry_run)
    return installer.install(**options), installer.setup.steps


def uninstall(node):
    installer_for("slurm", node.root, False).uninstall()


def at(node, path):
    return node.root / path.lstrip("/")


def contents(node):
    return {path: path.is_file() and path.read_bytes() for path in node.root.rglob("*")}


def problem(node):
    return next(state.problem for state in engine_states(node.root) if state.engine == "slurm")


@pytest.mark.parametrize("before", [None, PYXIS])
def test_install_repeats_and_uninstall_restores_every_byte(node, before):
    if before:
        node.write({PLUGSTACK: before})
    clean = contents(node)
    assert {slurm.PLUGIN, PLUGSTACK} < {change.path for change in install(node, dry_run=True)[0]}
    assert contents(node) == clean
    install(node)
    assert at(node, PLUGSTACK).read_bytes().decode() == LINE + (before or "")
    assert b"stamped for Slurm 24.05\0" in at(node, slurm.PLUGIN).read_bytes()
    assert (install(node)[0], problem(node)) == ([], None)
    uninstall(node)
    assert contents(node) == clean


def test_later_edits_and_the_last_options_stay(node):
    install(node, on_error="fail")
    node.write({PLUGSTACK: at(node, PLUGSTACK).read_text() + "required other.so\n"})
    install(node)
    assert at(node, PLUGSTACK).read_text() == LINE + "required other.so\n"
    assert at(node, slurm.OWN_STACK).read_text().endswith(PLUGIN_LINE.replace("skip", "fail"))
    uninstall(node)
    assert at(node, PLUGSTACK).read_text() == "required other.so\n"


def test_a_line_that_names_the_plugin_itself_is_replaced(node):
    node.write({PLUGSTACK: PLUGIN_LINE + PYXIS})
    install(node)
    assert at(node, PLUGSTACK).read_bytes().decode() == LINE + PYXIS


@pytest.mark.parametrize(
    ("match", "warns"), [("", True), ("match: {namespace: a}", True), ("match: {}", False)]
)
@pytest.mark.parametrize("opt_out", ["", "{name: out, match: {comment: novsysfs}, skip: true},"])
def test_a_policy_that_can_match_no_step_is_named(node, opt_out, match, warns):
    node.write({"/etc/site.yaml": f"views: [{opt_out} {{name: job, rdma: nearest, {match}}}]"})
    notes = node.install("slurm", policy="/etc/site.yaml").notes
    assert any("no view can narrow a Slurm step" in note for note in notes) == warns


def test_a_plugstack_that_slurm_conf_names(node):
    node.write(
        {
            "/etc/slurm/slurm.conf": "#PlugStackConfig=/no\nInclude site.conf\n",
            "/etc/slurm/site.conf": "plugstackconfig=/opt/spank.conf # ours\n",
        }
    )
    install(node)
    assert (at(node, "/opt/spank.conf").read_text(), at(node, PLUGSTACK).exists()) == (LINE, False)


def test_a_configless_node_leaves_the_line_to_the_controller(node):
    at(node, "/etc/slurm/slurm.conf").unlink()
    node.write({"/run/slurm/conf/slurm.conf": ""})
    assert any(step.endswith(LINE.strip()) for step in install(node)[1])
    assert problem(node) == "plugstack.conf does not name the plugin"
    node.write({"/run/slurm/conf/plugstack.conf": LINE})
    assert problem(node) is None


def test_doctor_finds_an_upgrade_and_a_wrong_order(node):
    install(node)
    node.write({"/usr/sbin/slurmd": "25.11.0-0rc1"})
    assert problem(node) == "steps get no view, because the plugin is for 24.05 and Slurm is 25.11"
    install(node)
    assert problem(node) is None
    node.write({PLUGSTACK: f"{PYXIS}\n{LINE}", f"{PLUGSTACK}.d/pyxis.conf": "required spank_pyxis.so"})
    assert "pyxis before vsysfs" in problem(node)


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ("/usr/sbin/slurmd", "no slurmd is in PATH"),
        ("/etc/slurm/slurm.conf", "no slurm.conf is in"),
        ("compiler", "needs a C compiler"),
    ],
)
def test_what_is_lacking_is_named_and_nothing_changes(node, monkeypatch, lack, message):
    if lack == "compiler":
        monkeypatch.setenv("PATH", "/absent")
    else:
        at(node, lack).unlink()
    clean = contents(node)
    with pytest.raises(Failure, match=message):
        install(node)
    assert contents(node) == clean


def test_with_no_compiler_a_plugin_that_was_copied_is_stamped(node, monkeypatch):
    at(node, slurm.PLUGIN).parent.mkdir(parents=True)
    at(node, slurm.PLUGIN).write_bytes(compile_once(need_tool("cc")))
    monkeypatch.setenv("PATH", "/absent")
    install(node)
    assert b"stamped for Slurm 24.05\0" in at(node, slurm.PLUGIN).read_bytes()
    assert problem(node) is None


def test_a_runtime_folder_that_plugstack_cannot_hold(node):
    with pytest.raises(BadInput, match="space"):
        install(node, runtime_dir="/run/my views")


def test_the_daemon_starts_before_slurmd(node):
    install(node)
    assert "Before=slurmd.service" in at(node, slurm.ORDER).read_text().splitlines()
