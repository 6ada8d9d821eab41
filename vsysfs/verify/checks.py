"""Runs every program without a view and in each view, and judges the answers."""

import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError

from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.host.inventory import Adapter, Device, Gpu
from vsysfs.host.pci import AMD, NVIDIA
from vsysfs.mounts.dev import LINKED_NODES
from vsysfs.mounts.our_mounts import within
from vsysfs.oci.hook_entry import UDEV_VARIABLE
from vsysfs.policy.file.wording import counted, listed, quoted
from vsysfs.policy.selection.access import usable_gpus
from vsysfs.policy.selection.numbering import counted_gpus, counted_partitions
from vsysfs.report.devices import name_of, names_in
from vsysfs.report.survey import Survey
from vsysfs.report.variables import variables_for
from vsysfs.twin.compare import compare
from vsysfs.twin.known import Difference
from vsysfs.verify.compare import Expectation, contrast, devices_named
from vsysfs.verify.place import Place
from vsysfs.verify.program import Facts, Failed, Job, NotInstalled, Program
from vsysfs.verify.programs import PROGRAMS
from vsysfs.verify.report import Check, Report
from vsysfs.verify.trials import Trial, choose_trials
from vsysfs.view.covers import Setting, choose_served
from vsysfs.view.mentions import Mentions
from vsysfs.view.verdict import State
from vsysfs.view.view import View

#: The caller's own choice of GPUs would count differently on the two sides, so programs run without it.
_GPU_CHOICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_SYS = "/sys"
#: What the twin comparison can judge on a replayed host.
_REPLAYED_ASPECTS = ("exists", "listed", "link", "read")
FIRST_STEP = "making the view"
_PYTHON = (sys.executable, "-P", "-m")

Answer = Facts | NotInstalled | Failed


@dataclass(frozen=True)
class Request:
    policy_text: bytes  # empty if there is no policy
    view: str | None  # None for all of the policy's views or, if it has none, the usual ones
    programs: Sequence[str]  # from `programs_named`
    command: Sequence[str]  # the user's own; it may be empty
    deadline: float  # the seconds that each program gets


def programs_named(words: Sequence[str]) -> list[str]:
    """Return the names that start with one of these words, or all for no word. Raises BadInput."""
    names = [*(program.name for program in PROGRAMS), _SYS]
    for word in words:
        if not any(name.lower().startswith(word.lower()) for name in names):
            raise BadInput(f"--program: no program {quoted(word)}; there are {listed(names)}")
    return [name for name in names if not words or name.lower().startswith(tuple(map(str.lower, words)))]


def verify(survey: Survey, request: Request, progress: Callable[[str], None]) -> Report:
    """Tell `progress` of each step before it is taken. Raises Failure if a view cannot be made."""
    with tempfile.TemporaryDirectory(prefix="vsysfs-verify-") as folder:
        trials = choose_trials(survey, request.policy_text, request.view, Path(folder))
        with closing(_Verifier(survey, request, progress)) as verifier:
            checks = [check for trial in trials for check in verifier.check_view(trial)]
    views = {trial.name: names_in(trial.assignment, survey.inventory) for trial in trials}
    host = survey.host
    return Report(
        views,
        checks,
        verifier.unproved(),
        "replayed" if not host.live else "view" if host.is_view else "live",
    )


class _Verifier:
    """Checks one view at a time. It keeps the programs' answers without a view, to use them again."""

    def __init__(self, survey: Survey, request: Request, progress: Callable[[str], None]) -> None:
        self._survey, self._request, self._progress = survey, request, progress
        self._variables: dict[str, str | None] = dict.fromkeys(_GPU_CHOICES)
        self._no_view = [*_PYTHON, "vsysfs.verify.whole_host", survey.host.folder or ""]
        self._host_option: list[str] = []
        if folder := survey.host.folder:
            self._variables |= dict([UDEV_VARIABLE])  # a replayed /sys is no sysfs, on either side
            self._host_option = ["--host", folder]
        self._host = Place(
            "the whole host", self._no_view if folder else (), self._variables, request.deadline
        )
        self._host_answers: dict[str, Answer] = {}
        self._proved_kinds: set[str] = set()

    def close(self) -> None:
        self._host.close()

    def check_view(self, trial: Trial) -> Iterator[Check]:
        survey = self._survey
        held = survey.held(trial.assignment)
        gpus = [gpu for gpu in held if isinstance(gpu, Gpu) and gpu.function.vendor == NVIDIA]
        job = Job(survey.inventory, gpus, variables_for(survey.host, held)[0])
        prefix = [*_PYTHON, "vsysfs", "run", str(trial.policy), *self._host_option, "--"]
        self._progress(f"{trial.name}: {FIRST_STEP}")
        with closing(
            Place(f"the view {quoted(trial.name)}", prefix, self._variables, self._request.deadline)
        ) as view:
            for program in (p for p in PROGRAMS if p.name in self._request.programs):
                self._progress(f"{trial.name}: {program.name}")
                yield self._check_program(program, trial, view, job)
            if self._request.command:
                self._progress(f"{trial.name}: {self._request.command[0]}")
                yield self._check_command(trial, view, job)
        if _SYS in self._request.programs:
            self._progress(f"{trial.name}: {_SYS}")
            yield self._check_sys(trial, prefix)

    def _check_program(self, program: Program, trial: Trial, view: Place, job: Job) -> Check:
        def skipped(reason: str) -> Check:
            return Check(trial.name, program.name, "skipped", reason)

        if program.uses_gpus and not job.gpus:
            return skipped("the view has no NVIDIA GPU")
        if program.uses_gpus or program.name not in self._host_answers:
            self._host_answers[program.name] = _ask(program, self._host, job)
        plain = self._host_answers[program.name]
        if isinstance(plain, Exception):
            return skipped(f"without a view too, it {plain}" if isinstance(plain, Failed) else str(plain))
        reached = [d for d in devices_named(plain, job.inventory) if isinstance(d, program.opens)]
        if not plain or (program.opens and not reached and not self._survey.host.live):
            return skipped("it finds none of the host's devices, without a view too")
        self._proved_kinds.update(map(self._kind_of, reached))

        stubs = () if program.opens else trial.view.scope.listed_stubs
        expectation = Expectation(job.inventory, trial.assignment, stubs)
        expected, viewed = expectation.expected(plain), _ask(program, view, job)
        if isinstance(viewed, Failed) and viewed.orderly and not expected:
            viewed = {}  # it says that there is no device, as it would on a node without any
        if isinstance(viewed, Exception):
            words = f"in the view, it {viewed}" if isinstance(viewed, Failed) else f"in the view, {viewed}"
            return Check(trial.name, program.name, "differs", words)
        if difference := next(expectation.differences(plain, viewed), None):
            return Check(trial.name, program.name, "differs", difference)
        # Answers about other things prove nothing, such as those about TCP from a UCX that lacks verbs.
        held = trial.assignment.devices(job.inventory)
        for whose, devices in (("host's", job.inventory.devices), ("view's", held)):
            keys = {device.key for device in devices if isinstance(device, program.opens)}
            if keys and keys.isdisjoint(device.key for device in reached):
                return skipped(f"it finds none of the {whose} devices, without a view too")
        detail = counted(len(expected), "fact") if expected else "it finds no device, as it should"
        return Check(trial.name, program.name, "same", detail)

    def _check_command(self, trial: Trial, view: Place, job: Job) -> Check:
        """Run the user's command both ways. Without a view, variables keep it to the view's devices."""
        name = f"command {os.path.basename(self._request.command[0])}"
        ports = {key: value for key, value in job.port_variables.items() if key not in os.environ}
        plain = self._host.run(self._request.command, ports | self._gpu_variables(trial))
        if plain.status != 0:
            return Check(trial.name, name, "skipped", f"without a view too, it {plain.ending}")
        viewed = view.run(self._request.command, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
        times = f"{plain.seconds:.2f} s without a view, {viewed.seconds:.2f} s in it"
        if viewed.status != 0:
            return Check(trial.name, name, "differs", f"in the view, it {viewed.ending}; {times}")
        return Check(trial.name, name, "same", f"exits with 0; {times}")

    def _gpu_variables(self, trial: Trial) -> dict[str, str]:
        variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        for name, vendor in (("CUDA_VISIBLE_DEVICES", NVIDIA), ("ROCR_VISIBLE_DEVICES", AMD)):
            gpus = [
                gpu for gpu in counted_gpus(self._survey.inventory, vendor) if gpu.function.vendor == vendor
            ]
            if counted_units := counted_partitions(usable_gpus(gpus)):
                held = (n for n, (gpu, _) in enumerate(counted_units) if gpu.key in trial.assignment.gpus)
                variables[name] = ",".join(map(str, held))
        return variables

    def _check_sys(self, trial: Trial, prefix: Sequence[str]) -> Check:
        to_hide = _to_hide(trial.view)
        try:
            found = compare(prefix, self._no_view, trial.view)
        except Failure as error:
            return Check(trial.name, _SYS, "differs", describe(error))
        if fault := next(filter(self._counts, found.faults), None):
            words = contrast(str(fault.plain), str(fault.viewed))
            return Check(trial.name, _SYS, "differs", f"/sys/{fault.path}: {fault.aspect}: {words}")
        hidden = set(found.hidden)
        # Only a path that was there both before and after the comparison counts.
        for path in sorted(to_hide & _to_hide(trial.view)):
            if path not in hidden and hidden.isdisjoint(map(str, Path(path).parents)):
                return Check(trial.name, _SYS, "differs", f"finds /sys/{path}, which the view should hide")
        return Check(trial.name, _SYS, "same", f"{found.paths:,} paths, with {len(found.hidden):,} hidden")

    def _counts(self, fault: Difference) -> bool:
        """Whether a difference in /sys counts as a failure."""
        if within(f"/sys/{fault.path}", os.path.dirname(LINKED_NODES)):  # where a user's view keeps its nodes
            return False
        # A replayed host is ordinary files. Only a view gives them the refusals and errors of a sysfs.
        host = self._survey.host
        is_refused = fault.path in host.sys.read_errors or fault.path.endswith("/config")
        return host.live or (fault.aspect in _REPLAYED_ASPECTS and not is_refused)

    def unproved(self) -> list[str]:
        """Return the names of the usable GPUs and adapters of each kind that no program has opened."""
        inventory = self._survey.inventory
        usable: list[Device] = [*counted_gpus(inventory), *(a for a in inventory.adapters if a.uverbs)]
        lacking = (device for device in usable if self._kind_of(device) not in self._proved_kinds)
        return [device.name if isinstance(device, Adapter) else name_of(device) for device in lacking]

    def _kind_of(self, device: Device) -> str:
        kinds = self._survey.inventory.kinds
        return device.kind if isinstance(device, Adapter) else kinds.get(device.key, device.group)


def _to_hide(view: View) -> set[str]:
    """Return the paths of the host that a view hides in the folders that it serves, relative to /sys."""
    mentions = Mentions(view.host, view.scope.layout, view.scope.assignment.pci_tree)
    served = choose_served(view, mentions, Setting())
    found = set()
    for folder in served.filtered | served.whole:
        verdict = view.explain(f"sys/{folder}")
        if verdict.state is State.HIDDEN and view.host.sys.exists(folder):
            found.add(folder)
        elif verdict.entry and stat.S_ISDIR(verdict.entry.mode) and not verdict.entry.refused:
            paths = (f"{folder}/{name}" for name in view.host.sys.names(folder))
            found.update(path for path in paths if view.verdict(f"sys/{path}").state is State.HIDDEN)
    return found


def _ask(program: Program, place: Place, job: Job) -> Answer:
    try:
        return program.ask(place.run, job)
    except (NotInstalled, Failed) as error:
        return error
    except (LookupError, ValueError, ParseError):
        return Failed("answers in a form that vsysfs cannot read")
