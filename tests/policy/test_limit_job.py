"""A `limit` that takes its devices from a batch job, and finds none."""

import pytest

from tests.support.policies import parse
from vsysfs.policy.selection.limit_job import why_no_job


@pytest.mark.parametrize(
    ("limit", "environ", "is_a_problem"),
    [
        ("gpus: {from: slurm}", {}, True),
        ("gpus: {from: slurm}", {"SLURM_JOB_GPUS": "", "CUDA_VISIBLE_DEVICES": "0"}, True),
        ("gpus: {from: slurm}", {"SLURM_JOB_GPUS": "0"}, False),
        ("gpus: {from: slurm}", {"SLURM_JOB_ID": "7"}, False),  # a job with no GPU
        ("gpus: {from: flux}", {"SLURM_JOB_ID": "7"}, True),
        ("gpus: {from: flux}", {"CUDA_VISIBLE_DEVICES": "-1"}, False),
        ("rdma: {from: slurm}", {}, True),
        ("gpus: {from: access}", {}, False),
        ("gpus: [0]", {}, False),
    ],
)
def test_only_a_source_with_none_of_its_variables_is_a_problem(limit, environ, is_a_problem):
    assert ("finds no job" in why_no_job(parse(f"limit: {{{limit}}}"), environ)) == is_a_problem
