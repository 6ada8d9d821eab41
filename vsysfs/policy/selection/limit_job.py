"""The batch job that a `limit` with `from` refers to. The daemon finds it in its own environment."""

from collections.abc import Mapping

from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.sources import SOURCES

#: Set in every job, so that one which was given no GPU is still known to be a job.
_JOB_IDS = {"slurm": ("SLURM_JOB_ID",), "flux": ("FLUX_JOB_ID", "FLUX_ENCLOSING_ID")}


def limit_variables(policy: Policy) -> list[str]:
    """Return the variables that the daemon needs from the job, to work out `limit`."""
    sources = policy.limit.sources if policy.limit else {}
    return list(dict.fromkeys(name for key, source in sources.items() for name in _variables(key, source)))


def why_no_job(policy: Policy, environ: Mapping[str, str]) -> str:
    """Return a problem if `limit` takes its devices from a job and none is in `environ`, and otherwise ""."""
    for key, source in policy.limit.sources.items() if policy.limit else ():
        names = _variables(key, source)
        if names and not any(map(environ.get, names)):
            return (
                f"{policy.where('limit', key)}: `from: {source}` finds no job, "
                f"so the limit is not the job's; start the daemon with the job's {' or '.join(names)}"
            )
    return ""


def _variables(key: str, source: str) -> tuple[str, ...]:
    return (*SOURCES[key][source].variables, *_JOB_IDS.get(source, ()))
