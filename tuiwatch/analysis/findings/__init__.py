"""This package finds what is wrong in a frame or a cluster. A new kind is one function of a frame, listed here."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tuiwatch.analysis.findings import gpus, hangs, memory, training
from tuiwatch.analysis.findings.finding import Finding
from tuiwatch.analysis.findings.ranks import RANK_KINDS, on_one_host, rank_findings
from tuiwatch.analysis.jobs import DistributedJob, JobKey, distributed_jobs, waiting_processes
from tuiwatch.model.frame import Cluster, Frame

__all__ = ["Finding", "findings"]

_MOST_SERIOUS_FIRST: tuple[Callable[[Frame], Iterable[Finding]], ...] = (
    gpus.gpu_lost,
    gpus.xid_fault,
    gpus.ecc,
    memory.oom_killed,
    memory.oom,
    on_one_host,
    hangs.stalled,
    training.leak,
    memory.host_memory,
    memory.near_cap,
    training.eval_with_grad,
    training.data_starved,
    memory.offloaded,
    memory.fragmentation,
    memory.without_a_hook,
    gpus.xid_warning,
    gpus.throttled,
    gpus.orphaned_memory,
    gpus.stray_context,
    gpus.idle_holder,
)


_latest: tuple[Frame | None, list[Finding]] = (None, [])


def findings(frame: Frame) -> list[Finding]:
    """Return the frame's findings. The latest are kept, since the screen, the history and alerts each ask for them."""
    global _latest
    judged, found = _latest
    if judged is not frame:
        found = [finding for rule in _MOST_SERIOUS_FIRST for finding in rule(frame)]
        _latest = frame, found
    return found.copy()


class ClusterSummary(NamedTuple):
    """This holds a cluster with what is derived from it, so that a key press need not derive that again."""

    nodes: Cluster
    jobs: Sequence[DistributedJob]
    findings: Sequence[Finding]

    def job(self, key: JobKey | None) -> DistributedJob | None:
        return next((job for job in self.jobs if job.key == key), None)


def cluster_findings(nodes: Cluster, jobs: Sequence[DistributedJob]) -> list[Finding]:
    """Return the findings of every host that answers, with ranks judged over all hosts together."""
    found, waiting = list(rank_findings(jobs)), waiting_processes(jobs)
    for node in nodes:
        own = findings(node.frame) if node.frame and node.error is None else []
        own = [each for each in own if each.kind != "stalled" or (node.target, each.pid) not in waiting]
        found += [each._replace(host=node.target) for each in own if each.kind not in RANK_KINDS]
    return found


def summarise_cluster(nodes: Cluster) -> ClusterSummary:
    jobs = distributed_jobs(nodes)
    found = [
        each if each.kind in RANK_KINDS else each._replace(message=f"On {each.host}: {each.message}")
        for each in cluster_findings(nodes, jobs)
    ]
    return ClusterSummary(nodes, jobs, found)
