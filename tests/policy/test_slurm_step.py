"""What a Slurm step counts as granted, from what its tasks report."""

import os
from pathlib import Path

import pytest

from tests.support.policies import Machine, mlx5, parse
from vsysfs.base.errors import BadInput
from vsysfs.engines.slurm import SOURCE
from vsysfs.host.load import loaded_host
from vsysfs.oci.hook_entry import UDEV_VARIABLE
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection.adapter_variables import VARIABLES
from vsysfs.policy.selection.matching import shadowed_by
from vsysfs.policy.selection.renumber import _VENDORS
from vsysfs.policy.selection.slurm_step import VALUE_BYTES, Report, grant_of, needs_no_tasks, task_variables


@pytest.fixture(scope="module")
def node(h100, h100_inventory):
    with loaded_host(str(h100)) as host:
        yield Machine(host, h100_inventory)


def assigned(node, policy="version: 1", *, denied=(), opens=(), whole_job=False, has_gres=True, **env):
    nodes = {n.rdev: n.rdev not in denied for n in node.inventory.nodes} | dict.fromkeys(opens, True)
    grant = grant_of(
        Report(env, nodes), node.host, node.inventory, whole_job=whole_job, hands_out_gpus=lambda: has_gres
    )
    return node.container(parse(policy), grant.nodes, env=grant.env)


def gpus(node, assignment):
    return [device for device in node.shown(assignment) if isinstance(device, int)]


@pytest.mark.parametrize(("has_gres", "expected"), [(True, []), (False, list(range(8)))])
def test_where_slurm_hands_out_no_gpu_every_job_keeps_them_all(node, has_gres, expected):
    assert gpus(node, assigned(node, has_gres=has_gres)) == expected


@pytest.mark.parametrize(("whole_job", "expected"), [(True, [1, 2]), (False, [5])])
def test_the_kind_of_step_chooses_the_variable(node, whole_job, expected):
    env = {"SLURM_JOB_GPUS": "1,2", "SLURM_STEP_GPUS": "5", "SLURM_GPUS_ON_NODE": "1"}
    assert gpus(node, assigned(node, whole_job=whole_job, **env)) == expected


def test_the_policy_for_run_does_not_count_again_what_the_cgroup_has_said(node):
    policy = "views: [{name: job, match: {}, gpus: {from: slurm}, rdma: nearest}]"
    env = {"SLURM_STEP_GPUS": "0,1", "SLURM_GPUS_ON_NODE": "2"}
    found = assigned(node, policy, denied=node.nodes(1, 2, 3, 5, 6, 7), **env)
    assert node.shown(found) == [0, 4, *mlx5(0, 4)]


def test_an_adapter_that_it_may_not_open_is_not_its_own(node):
    shown = node.shown(assigned(node, denied=node.nodes("mlx5_1")))
    assert set(shown) == {adapter.name for adapter in node.inventory.adapters} - {"mlx5_1"}


def test_it_has_the_imex_channel_that_slurm_made_for_it_alone(node):
    hosts = [channel.rdev for channel in node.inventory.imex_channels.values()]
    found = assigned(node, denied=hosts, opens=[os.makedev(node.inventory.imex_major, 77)])
    assert found.imex_channels == {77}


@pytest.mark.parametrize("name", ["APPTAINER_MOUNT", "SINGULARITY_MOUNT"])
def test_a_users_mounts_for_apptainer_stay_and_ours_comes_once(node, name):
    first = task_variables(Report({name: "type=bind,src=/a,dst=/a"}), node.inventory, Assignment()).variables
    assert first["APPTAINER_MOUNT"] == "type=bind,source=/sys,destination=/sys\ntype=bind,src=/a,dst=/a"
    assert first["SINGULARITY_MOUNT"] == first["APPTAINER_MOUNT"]
    assert task_variables(Report(first), node.inventory, Assignment()).variables == first


@pytest.mark.parametrize("name", ["APPTAINER_MOUNT", "SINGULARITY_MOUNT", "CUDA_VISIBLE_DEVICES"])
def test_a_variable_that_the_plugin_cut_is_not_replaced(node, name):
    found = task_variables(Report({name: "0," * (VALUE_BYTES // 2)}), node.inventory, Assignment())
    assert name.replace("SINGULARITY", "APPTAINER") not in found.variables
    assert found.warning == f"{name} is too long to be adapted to the view, and stays as it is"


def test_the_plugin_reports_the_variables_that_the_daemon_sets():
    source = SOURCE.read_text()
    assert [name for name in (*_VENDORS, *VARIABLES, UDEV_VARIABLE[0]) if f'"{name}"' not in source] == []
    assert f"VALUE_BYTES = {VALUE_BYTES} " in source


def test_no_container_matches_a_key_for_slurm(node):
    policy = parse("views: [{name: steps, match: {user: '*'}}, {name: rest, match: {}}]")
    assert node.container(policy).view == "rest"
    assert node.container(policy, slurm={"user": "u"}).view == "steps"
    assert shadowed_by(policy.views[1], policy.views[:1]) == {False: ()}


def test_a_view_cannot_grant_to_steps():
    with pytest.raises(BadInput, match="only Slurm grants"):
        parse("views: [{name: v, match: {partition: a}, grant: true}]")


@pytest.mark.parametrize(
    ("denied", "env", "suffices"),
    [
        ((2, 3, 4, 5, 6, 7), {}, True),
        ((4, 5, 6, 7), {}, False),  # the job's, as under cgroup v2
        ((), {}, False),
        ((2, 3, 4, 5, 6, 7, "mlx5_1"), {}, False),
        ((2, 3, 4, 5, 6, 7), {"SLURM_STEP_NICS": "mlx4_0"}, False),
    ],
)
def test_when_slurmstepds_own_report_suffices(node, denied, env, suffices):
    nodes = {n.rdev: n.rdev not in node.nodes(*denied) for n in node.inventory.nodes}
    assert needs_no_tasks(Report({"SLURM_GPUS_ON_NODE": "2", **env}, nodes), node.inventory) == suffices


def test_the_shipped_policy_narrows_a_step(node):
    policy = (Path(__file__).parents[2] / "policies/slurm.yaml").read_text()
    assert node.shown(assigned(node, policy, SLURM_STEP_GPUS="2", SLURM_GPUS_ON_NODE="1")) == [2, "mlx5_2"]


def test_numbers_that_count_mig_slices_are_not_taken_for_gpus(node):
    env = {"SLURM_STEP_GPUS": "1", "SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "MIG-0123"}
    assert gpus(node, assigned(node, **env)) == list(range(8))


@pytest.mark.parametrize(("env", "expected"), [({}, list(range(8))), ({"SLURMD_NODENAME": "a"}, [])])
def test_an_adopted_ssh_login_keeps_the_gpus_that_it_may_open(node, env, expected):
    assert gpus(node, node.view("gpus: {from: slurm}", SLURM_JOB_ID="7", **env)) == expected
