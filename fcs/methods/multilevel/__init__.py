"""Imputation of rows that lie in clusters, and of columns that describe the clusters."""

from fcs.kit import Method, hookimpl
from fcs.methods.multilevel.cluster_level import ClusterMean, ClusterNorm, ClusterPmm
from fcs.methods.multilevel.mixed import (
    MixedHeteroscedastic,
    MixedLogreg,
    MixedNorm,
    MixedPan,
    MixedPmm,
)


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "2l.norm": MixedHeteroscedastic(),
        "2l.pan": MixedPan(),
        "2l.lmer": MixedNorm(),
        "2l.pmm": MixedPmm(),
        "2l.bin": MixedLogreg(),
        "2lonly.mean": ClusterMean(),
        "2lonly.norm": ClusterNorm(),
        "2lonly.pmm": ClusterPmm(),
    }
