"""The programs that `verify` compares. Each module says how to run one, and how to read its answer."""

from vsysfs.host.inventory import Adapter, Gpu
from vsysfs.verify.program import Program
from vsysfs.verify.programs import (
    cuda,
    fi_info,
    ibv_devinfo,
    libudev,
    lspci,
    lstopo,
    nccl,
    nvidia_smi,
    rocm_smi,
    ucx_info,
)

PROGRAMS = (
    Program("nvidia-smi -L", nvidia_smi.ask_list, opens=(Gpu,)),
    Program("nvidia-smi topo", nvidia_smi.ask_topology, opens=(Gpu,)),
    Program("CUDA devices", cuda.ask_devices, opens=(Gpu,)),
    Program("CUDA context", cuda.ask_context, opens=(Gpu,), uses_gpus=True),
    Program("NCCL", nccl.ask, opens=(Gpu, Adapter), uses_gpus=True),
    Program("rocm-smi", rocm_smi.ask, opens=(Gpu,)),
    Program("ibv_devinfo", ibv_devinfo.ask, opens=(Adapter,)),
    Program("ucx_info", ucx_info.ask, opens=(Adapter,)),
    Program("fi_info", fi_info.ask, opens=(Adapter,)),
    Program("lstopo", lstopo.ask),
    Program("lspci", lspci.ask),
    Program("libudev", libudev.ask),
)
