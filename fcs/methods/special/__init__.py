"""Methods for special purposes: variants of matching, and values missing not at random."""

from fcs.kit import Method, hookimpl
from fcs.methods.special.matching import Midastouch, Mpmm, Quadratic
from fcs.methods.special.not_at_random import MnarLogreg, MnarNorm, RandomIndicator


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "midastouch": Midastouch(),
        "quadratic": Quadratic(),
        "ri": RandomIndicator(),
        "mnar.norm": MnarNorm(),
        "mnar.logreg": MnarLogreg(),
        "mpmm": Mpmm(),
    }
