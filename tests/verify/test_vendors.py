"""`vsysfs verify` with the vendors' own programs. The Soft-RoCE guest has those that need a real adapter.

nvidia-smi, NVML, libcuda, NCCL and rocm-smi are real. CUDA's context and NCCL's transfer need a GPU, so
there the doubles of tests/nccl stand in.
"""

import pytest

from tests.kinds.conftest import machine  # noqa: F401
from tests.kinds.test_amd import real_kfd  # noqa: F401
from tests.nccl.conftest import doubles, release  # noqa: F401
from tests.nccl.judge import VARIABLES
from tests.nvidia import wiring
from tests.nvidia.driver import RELEASES, driver_for
from tests.support.mounted import write_policy
from tests.support.needs import lab_dir, need
from tests.support.nvidia import load_driver
from tests.verify.command import beside_cpus, breaking, verified, with_value, without_node

NVIDIA = ["nvidia-smi -L", "nvidia-smi topo", "CUDA devices"]
TWO_GPUS = "gpus: [0, 2], rdma: nearest"


def install(sandbox, host, inventory, release="550"):  # noqa: F811
    """The sandbox gets no nodes and no /proc/driver, since `--host` brings those."""
    return driver_for(sandbox, host, inventory, wiring.to_switches_off_the_bus, release)


@pytest.mark.parametrize("driver", RELEASES)
def test_a_live_host_with_nvidias_driver(sandbox, host, inventory, driver):
    """To `verify` this is the machine itself, where a user's own choice of GPUs must not count."""
    env = install(sandbox, host, inventory, driver).variables() | {"CUDA_VISIBLE_DEVICES": "1"}
    sandbox.make_nodes(inventory)
    load_driver(sandbox, host)
    sandbox.sh(f"mount --make-rprivate /sys; mount --bind {host}/sys /sys")

    found = verified(sandbox, programs=["nvidia-smi", "cuda"], env=env, user=True)

    assert [found.results(program) for program in NVIDIA] == [{"same"}] * 3
    assert found.results("CUDA context") == {"skipped"}
    assert found.detail("CUDA context").startswith("without a view too, it exits with 1: cuDevicePrimaryCtx")
    # Nothing here can open the adapters.
    assert (found.exit_code, found.report["unproved"]) == (1, ["mlx5_0", "mlx5_1", "mlx5_2"])


@pytest.mark.on_request
def test_a_simulated_h100_over_the_stand_in(sandbox, h100, h100_inventory):
    env = driver_for(sandbox, h100, h100_inventory, wiring.to_switches).variables()
    found = verified(sandbox, "--host", "h100", env=env)
    assert ([found.results(program) for program in NVIDIA], found.exit_code) == ([{"same"}] * 3, 0)


def test_nvidias_programs_may_fail_in_a_view_with_adapters_and_no_gpu(sandbox, host, inventory):
    env = install(sandbox, host, inventory).variables()
    found = verified(sandbox, write_policy(sandbox, "rdma: all"), "--host", host, programs=NVIDIA, env=env)
    assert [found.results(program) for program in NVIDIA] == [{"same"}] * 3


def test_nvidias_programs_miss_a_gpu_whose_node_does_not_open(sandbox, host, inventory):
    env = install(sandbox, host, inventory).variables()
    env |= breaking(without_node(f"/dev/{inventory.gpus[2].node.path}"))
    found = verified(sandbox, write_policy(sandbox, TWO_GPUS), "--host", host, programs=NVIDIA, env=env)
    assert found.differences == dict.fromkeys(NVIDIA, "does not find GPU2 in the view")


def test_a_gpu_that_is_not_found_without_a_view_either_is_not_passed(sandbox, host, inventory):
    env = install(sandbox, host, inventory).variables()
    sandbox.make_nodes(inventory)
    load_driver(sandbox, host)
    sandbox.sh(f"mount --make-rprivate /sys; mount --bind {host}/sys /sys")
    sandbox.sh(without_node(f"/dev/{inventory.gpus[2].node.path}"))
    found = verified(sandbox, write_policy(sandbox, "gpus: [2]"), programs=NVIDIA, env=env, user=True)
    assert [found.results(program) for program in NVIDIA] == [{"skipped"}] * 3
    assert found.detail("CUDA devices") == "it finds none of the view's devices, without a view too"


def test_nvidia_smi_feels_a_gpu_in_another_place(sandbox, host, inventory):
    env = install(sandbox, host, inventory).variables()
    env |= breaking(beside_cpus(inventory.gpus[2], "1"))
    sandbox.sh("umount -Rl /sys/fs/cgroup")  # or it keeps only the CPUs that this machine has
    found = verified(sandbox, write_policy(sandbox, TWO_GPUS), "--host", host, programs=NVIDIA, env=env)
    assert list(found.differences) == ["nvidia-smi topo"]
    assert " without a view, " in found.differences["nvidia-smi topo"]


@pytest.fixture
def with_doubles(sandbox, host, inventory, doubles, release):  # noqa: F811
    """Runs `verify` on a view of these keys, with real NCCL and NVML over the doubles."""
    nccl = lab_dir() / "nccl" / release / "libnccl.so.2"
    need(nccl.exists(), f"{nccl} is missing: run .ci/setup-nccl, with --all for the tests on request")
    env = install(sandbox, host, inventory).variables(doubles / "probed", doubles) | VARIABLES
    env["REAL_NCCL"] = str(nccl)

    def run(keys, **variables):
        policy = write_policy(sandbox, keys)
        return verified(sandbox, policy, "--host", host, programs=["cuda c", "nccl"], env=env | variables)

    return run


def test_a_context_and_an_all_reduce(with_doubles, release):  # noqa: F811
    found = with_doubles(TWO_GPUS)
    if release == "2.21":  # it knows the peer-memory module only by the files that a view adds
        assert found.differences == {
            "NCCL": "mlx5_0: GPUDirect RDMA is disabled without a view, enabled in it"
        }
        return
    assert (found.results("CUDA context"), found.results("NCCL"), found.exit_code) == ({"same"}, {"same"}, 0)


def test_a_context_and_an_all_reduce_fail_without_a_gpu(with_doubles, inventory):
    gpu = inventory.gpus[2]
    found = with_doubles(TWO_GPUS, **breaking(without_node(f"/dev/{gpu.node.path}")))
    words = f"in the view, it exits with 1: CUDA does not find the GPU {gpu.address}"
    assert found.differences == {"CUDA context": words, "NCCL": words}


@pytest.mark.parametrize("release", ["2.27", pytest.param("newest", marks=pytest.mark.on_request)])
def test_nccl_feels_a_policy_that_costs_it_gpudirect(with_doubles):
    found = with_doubles("gpus: [0], rdma: nearest, peermem: never")
    assert found.differences == {"NCCL": "mlx5_0: GPUDirect RDMA is enabled without a view, disabled in it"}


@pytest.mark.on_request
def test_a_wrong_sum_is_never_passed(with_doubles):
    found = with_doubles(TWO_GPUS, NO_TRANSFER="1")
    assert found.results("NCCL") == {"skipped"}
    assert found.detail("NCCL").endswith("the all-reduce gives a wrong sum")


def test_rocm_smi(sandbox, real_kfd):  # noqa: F811
    folder = lab_dir() / "rocm/bin"
    need(folder.is_dir(), f"{folder} is missing: run .ci/setup-rocm")
    sandbox.make_nodes(real_kfd.inventory)
    options = write_policy(sandbox, "gpus: [2, 5], rdma: nearest"), "--host", real_kfd.host.folder
    env = {"PATH": f"{folder}:{sandbox.sh('echo $PATH').strip()}"}
    other_model = with_value(f"/sys/{real_kfd.inventory.gpus[5].function.path}/device", "0x1234")

    whole = verified(sandbox, *options, programs=["rocm-smi"], env=env)
    broken = verified(sandbox, *options, programs=["rocm-smi"], env=env | breaking(other_model))

    assert (whole.results("rocm-smi"), whole.exit_code) == ({"same"}, 0), whole.report
    assert broken.differences["rocm-smi"].startswith("GPU5: ")
