"""A job with two tasks on a node. NCCL merges what they see, and tells adapters apart by number alone."""

BOTH = "gpus: [0, 2], rdma: nearest"
RAILS = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]


def assert_refused(outcome):
    """NCCL 2.21 asks NVML about the other ranks' GPUs, and so stops with an error if their nodes are away."""
    assert outcome.exit_statuses == {1}
    assert outcome.warnings == {"nvmlDeviceGetHandleByPciBusId() failed: Not Found"}


def test_one_view_for_all_ranks_works(judge_on):
    judge = judge_on("h100")
    outcome = judge.in_views([(BOTH, [0]), (BOTH, [2])])
    assert outcome.is_clean
    assert outcome.sends == {(0, "mlx5_0", True), (2, "mlx5_2", True)}
    assert outcome.graphs == judge.on_whole_host(BOTH).graphs


def test_a_view_for_each_task_invents_no_nvswitch_between_bridged_pairs(judge_on, release):
    judge = judge_on("pairs")
    outcome = judge.in_views([(f"gpus: [{gpu}], rdma: all", [gpu]) for gpu in (0, 2)])
    if release == "2.21":
        assert_refused(outcome)
        return
    whole = judge.on_whole_host("gpus: [0, 2], rdma: all")
    assert outcome.is_clean and not outcome.has_nvswitch
    assert (outcome.graphs, outcome.connections) == (whole.graphs, whole.connections)


def test_a_view_for_each_task_with_the_same_adapters_is_as_good_as_plain_containers(judge_on, release):
    """Both are worse than the whole host: each GPU is number 0 in its NVML, by which NCCL deals adapters."""
    judge = judge_on("h100")
    outcome = judge.in_views([(f"gpus: [{gpu}], rdma: {RAILS}", [gpu]) for gpu in (0, 2)])
    plain = judge.in_plain_containers([0, 2], RAILS)
    if release == "2.21":
        assert_refused(outcome)
        assert_refused(plain)
        return
    assert outcome.is_clean
    assert (outcome.graphs, outcome.connections) == (plain.graphs, plain.connections)
    first, second = ({adapter for gpu, adapter, _ in outcome.sends if gpu == own} for own in (0, 2))
    assert first == second


def test_tasks_with_different_adapters_lose_rings_and_are_warned(judge_on, release, capfd):
    """Each task calls its own adapter number 0, so NCCL takes the two for one."""
    judge = judge_on("h100")
    tasks = [(f"gpus: [{gpu}], rdma: nearest", [gpu]) for gpu in (0, 2)]
    outcome = judge.in_views(tasks, launcher=["env", "PMIX_NAMESPACE=one-job"])
    assert "another rank of this job" in capfd.readouterr().err
    if release == "2.21":
        assert_refused(outcome)
    else:
        assert outcome.is_clean
        assert outcome.ring_channels == judge.on_whole_host(BOTH).ring_channels / 2
