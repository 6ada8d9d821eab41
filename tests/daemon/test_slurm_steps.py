"""The daemon's side of a Slurm step, where it reads what a job's user can set."""

import os

from vsysfs.frontends.slurm_controller import Controller, Installation
from vsysfs.frontends.slurm_job import whole_job
from vsysfs.frontends.slurm_reports import read_reports, whole_step
from vsysfs.policy.selection.slurm_step import Report


def test_only_a_task_names_the_node_of_which_slurm_is_asked(tmp_path):
    reports = tmp_path / "reports"
    reports.write_text("task -1\0variable SLURMD_NODENAME=login\0task 0\0variable SLURMD_NODENAME=gpu1\0")
    with reports.open() as file:
        assert whole_step(*read_reports(file.fileno(), 0)).env == {}
        assert whole_step(*read_reports(file.fileno(), 1)).env == {"SLURMD_NODENAME": "gpu1"}


def test_a_named_container_keeps_its_steps_gpu_whatever_scontrol_says(h100_inventory):
    step = Report({"SLURM_STEP_GPUS": "2", "SLURM_GPUS_ON_NODE": "1"})
    assert whole_job(step, step, os.getpid(), h100_inventory, list).env["SLURM_JOB_GPUS"] == "2"


def test_what_is_read_of_squeue_and_of_gres_conf(tmp_path):
    """A job has a QOS only with slurmdbd, which the lab lacks. So a script stands in for Slurm's commands."""
    (tmp_path / "bin").mkdir()
    for name, script in {
        "squeue": "echo '8|a|b|c'; echo '7|all|(null)|high'",
        "sinfo": "echo gpu:8",
        "scontrol": "echo $3 | tr , ' '",
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nPATH=/bin; {script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "slurm.conf").touch()
    (tmp_path / "gres.conf").write_text("NodeName=c Name=gpu # Flags=CountOnly\ninclude more.conf\n")
    (tmp_path / "more.conf").write_text("nodename=a,b Name=gpu \\\n flags=explicit,countonly\n")
    slurm, controller = Installation(tmp_path / "sbin/slurmstepd", str(tmp_path / "slurm.conf")), Controller()

    assert controller.facts_of(7, {"qos"}, slurm) == {"partition": "all", "qos": "high"}
    assert [controller.hands_out_gpus(node, slurm) for node in "abc"] == [False, False, True]
