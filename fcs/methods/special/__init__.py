"""Methods for special purposes: kernels of donors, squares, blocks and non-ignorable gaps."""

from fcs.kit import Method, hookimpl
from fcs.methods.special.indicator import RandomIndicator
from fcs.methods.special.midastouch import Midastouch
from fcs.methods.special.mnar import MnarLogreg, MnarNorm
from fcs.methods.special.multivariate import Mpmm
from fcs.methods.special.quadratic import Quadratic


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
