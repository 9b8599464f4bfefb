"""What is wrong across several hosts."""

from dataclasses import replace

from tuiwatch.analysis.findings import Finding, findings
from tuiwatch.analysis.findings.ranks import KINDS, rank_findings
from tuiwatch.analysis.jobs import distributed_jobs
from tuiwatch.model.cluster import Cluster


def cluster_findings(cluster: Cluster) -> list[Finding]:
    """Ranks are judged over all hosts together, and each host's own findings name it."""
    found = list(rank_findings(distributed_jobs(cluster)))
    for node in cluster:
        own = findings(node.frame) if node.frame and node.error is None else []
        found += [replace(each, message=f"On {node.target}: {each.message}") for each in own if each.kind not in KINDS]
    return found
