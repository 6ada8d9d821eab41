"""Answers that UCX and libfabric give only on hardware, written in the form that their sources print."""

import pytest

from tests.support.needs import need_tool
from vsysfs.policy.assignment import Assignment
from vsysfs.verify.compare import Expectation, devices_named
from vsysfs.verify.program import Job, Result
from vsysfs.verify.programs import fi_info, ucx_info


@pytest.fixture(autouse=True)
def _tools():
    for name in ("ucx_info", "fi_info"):
        need_tool(name)


def read(program, inventory, *blocks):
    return program.ask(lambda *_: Result(0, "".join(blocks), ""), Job(inventory))


def endpoint(provider, domain):
    return f"provider: {provider}\n    fabric: any\n    domain: {domain}\n    type: FI_EP_RDM\n"


def transport(name, device, bandwidth=None):
    head = f"#      Transport: {name}\n#         Device: {device}\n"
    if bandwidth is None:
        return f"{head}#   < failed to open interface >\n"
    return f"{head}#            bandwidth: {bandwidth}/ppn + 0.00 MB/sec\n#              latency: 600 nsec\n"


TCP = endpoint("tcp", "lo")


def test_libfabrics_providers_come_and_go_with_the_last_adapter(inventory):
    on_host = endpoint("ucx", "ucx"), endpoint("psm3", "mlx5_0"), endpoint("verbs", "mlx5_0-dgram")
    plain = read(fi_info, inventory, TCP, *on_host)
    viewed = read(fi_info, inventory, TCP, endpoint("psm3", "lo"), endpoint("psm3;ofi_rxd", "lo"))

    assert list(Expectation(inventory, Assignment()).differences(plain, viewed)) == []
    with_adapter = Expectation(inventory, Assignment(ports=frozenset([inventory.ports[0].id])))
    assert next(with_adapter.differences(plain, viewed)) == "does not find mlx5_0 in the view"


def test_psm3_offers_a_slower_adapter_on_both_sides(inventory):
    def fi_info_among(*fastest_first):
        def run(command, variables):
            offered = fastest_first if variables.get("PSM3_NIC_SPEED") == "any" else fastest_first[:1]
            blocks = [endpoint("verbs", name) for name in fastest_first]
            return Result(0, "".join([*blocks, *(endpoint("psm3", name) for name in offered)]), "")

        return fi_info.ask(run, Job(inventory))

    expectation = Expectation(inventory, Assignment(ports=frozenset([inventory.ports[1].id])))
    assert list(expectation.differences(fi_info_among("mlx5_0", "mlx5_1"), fi_info_among("mlx5_1"))) == []


def test_an_adapter_that_ucx_cannot_open_is_not_reached(inventory):
    facts = read(ucx_info, inventory, transport("rc_mlx5", "mlx5_0:1"), transport("rc_mlx5", "mlx5_1:1", 9))
    assert [device.name for device in devices_named(facts, inventory)] == ["mlx5_1"]


@pytest.mark.parametrize(("name", "device"), [("cuda_ipc", "cuda"), ("gaudi_gdr", "gaudi_gdr")])
def test_ucxs_gpu_transports_are_needed_with_a_gpu_whatever_its_model(inventory, name, device):
    plain, slower = (read(ucx_info, inventory, transport(name, device, speed)) for speed in (400000, 6911))
    with_gpu = Expectation(inventory, Assignment(gpus=frozenset([inventory.gpus[1].key])))

    assert list(with_gpu.differences(plain, slower)) == []
    assert next(with_gpu.differences(plain, {})) == "does not find the GPUs in the view"
    assert list(Expectation(inventory, Assignment()).differences(plain, {})) == []
