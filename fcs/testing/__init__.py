"""The conformance suite for imputation methods: running its checks, and reporting on them."""

import functools
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from fcs.data.arguments import check_choice, check_count
from fcs.data.column import KINDS, Kind
from fcs.engine.plan.choices import MethodLike, method_name
from fcs.errors import FcsError, FcsValueError, FcsWarning, names_keywords, suggestion
from fcs.kit import Ability, Family, Method, visit_arrays
from fcs.methods.registry import Registry, as_method
from fcs.testing import checks
from fcs.testing.trial import Failure, Target, Trial, cause_of, counts, method_frames

__all__ = ["CHECKS", "ConformanceError", "check_likelihood", "check_method"]

Check = Callable[[Trial], None]


def _by_name(*checks: Check) -> dict[str, Check]:
    return {check.__name__.replace("_", " "): check for check in checks}


_FOR_EVERY_KIND = _by_name(checks.declaration, checks.shapes, checks.dtypes)
_BASICS = _FOR_EVERY_KIND | _by_name(
    *(checks.seed, checks.global_generators, checks.chains, checks.threads, checks.continuation),
    *(checks.edge_counts, checks.units, checks.predictors, checks.copies),
)
_ABILITIES = {name: getattr(checks, name.replace(" ", "_")) for name in get_args(Ability)}
# These compare runs, so they fail whenever a seed does not repeat one.
_NEED_SEED = ("chains", "threads", "continuation")
CHECKS = (*_BASICS, *_ABILITIES)
"""The names of all checks."""


class ConformanceError(FcsError, AssertionError):
    """A method failed checks.

    `failures` says what went wrong, by the name of the check. The message tells each cause once,
    with the checks that it failed and any traceback of the method's code.
    """

    def __init__(self, name: str, failures: Mapping[str, str], causes: Sequence[str]) -> None:
        super().__init__(name, failures, causes)
        self.name, self.failures, self._causes = name, dict(failures), causes

    def __str__(self) -> str:
        return "\n".join([f"Method {self.name!r} failed these checks:", *self._causes])


class _Fault(NamedTuple):
    check: str
    kind: Kind
    error: Exception


@names_keywords
def check_method(
    method: MethodLike,
    *,
    options: Mapping[str, Any] | None = None,
    target: str | Target | None = None,
    per_cluster: bool | None = None,
    checks: Iterable[str] | None = None,
    seed: int = 0,
) -> list[str]:
    """Try a method on simulated tables, and return the names of the checks that it passed.

    The tables have the predictors ``x`` and ``z`` and the target ``y``; for a multivariate method
    also the target ``y2``, and for a multilevel one ``cluster``. A method may declare its own
    `options`, `target` and `per_cluster` in a class attribute, as ``trial = {"target": "count"}``.

    Parameters
    ----------
    method
        A name, a function or an `fcs.Method`.
    options
        Options that the method needs, such as ``{"quad_outcome": "x"}``.
    target
        What a numeric target holds: "normal", "count", or what a function ``(signal, rng)``
        returns, which should rise with the signal. Only a normal target has its units changed.
    per_cluster
        Whether the method imputes columns that are constant within each cluster: by default, if
        it declares the ability "cluster level".
    checks
        Some of `CHECKS`, in place of the general ones and those of the declared abilities.
    seed
        Seeds the tables and the runs.

    Raises
    ------
    ConformanceError
        With every check that failed, and each cause once.
    """
    check_count("seed", seed, least=0)
    found = Registry().find(method)[0] if isinstance(method, str) else as_method(method)
    declared = getattr(found, "trial", {})
    if per_cluster is None:
        per_cluster = declared.get("per_cluster", "cluster level" in found.abilities)
    needs = (
        {**declared.get("options", {}), **(options or {})},
        _target(target or declared.get("target", "normal")),
        per_cluster,
    )
    chosen, faults = _chosen(found, checks), list[_Fault]()
    for name in chosen:
        for kind in _kinds(found, name):
            unseeded = (one.error for one in faults if (one.check, one.kind) == ("seed", kind))
            error = next(unseeded, None) if name in _NEED_SEED else None
            trial = Trial(found, kind, *needs, seed)
            if error := error or _run((_BASICS | _ABILITIES)[name], trial):
                faults.append(_Fault(name, kind, error))
    if faults:
        by_check = _grouped(faults, lambda fault: fault.check)
        by_cause = _grouped(faults, lambda fault: cause_of(fault.error))
        failures = {name: _reasons(own) for name, own in by_check.items()}
        raise ConformanceError(method_name(method), failures, [*map(_report, by_cause.values())])
    return chosen


def _target(given: str | Target) -> Target | None:
    known = {"normal": None, "count": counts}
    if callable(given):
        return given
    check_choice("target", given, known)
    return known[given]


def _chosen(method: Method, checks: Iterable[str] | None) -> list[str]:
    if checks is None:
        return [*_BASICS, *(name for name in _ABILITIES if name in method.abilities)]
    chosen = [checks] if isinstance(checks, str) else list(checks)
    for name in chosen:
        if name not in CHECKS:
            raise FcsValueError(f"There is no check {name!r}. {suggestion(name, CHECKS)}")
    return chosen


def _kinds(method: Method, check: str) -> list[Kind]:
    """The slower checks take the numeric kind and one categorical kind, the most general."""
    declared = [kind for kind in KINDS if kind in method.kinds] or [KINDS[0]]
    if check in _FOR_EVERY_KIND:
        return declared
    general = [kind for kind in ("unordered", "ordered", "binary") if kind in declared][:1]
    return [kind for kind in declared if kind == "numeric" or kind in general]


def _run(check: Check, trial: Trial) -> Exception | None:
    """Return what a check raises, if anything."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FcsWarning)
        warnings.simplefilter("error", RuntimeWarning)
        try:
            check(trial)
        except (Failure, FcsError) as error:
            return error
        except RuntimeWarning as error:
            return Failure(f"Its imputations cannot be judged: {error}.")
    return None


def _grouped(faults: list[_Fault], key: Callable[[_Fault], Any]) -> dict[Any, list[_Fault]]:
    groups: dict[Any, list[_Fault]] = {}
    for fault in faults:
        groups.setdefault(key(fault), []).append(fault)
    return groups


def _kinds_of(faults: list[_Fault]) -> str:
    return f"[{', '.join(dict.fromkeys(fault.kind for fault in faults))}]"


def _reasons(faults: list[_Fault]) -> str:
    by_text = _grouped(faults, lambda fault: str(fault.error))
    return " ".join(f"{_kinds_of(own)} {text}" for text, own in by_text.items())


def _report(faults: list[_Fault]) -> str:
    """Tell one cause: the checks that it failed, its message, and where the method raised it."""
    names, error = ", ".join(dict.fromkeys(fault.check for fault in faults)), faults[0].error
    lines = [f"- {names}: {_kinds_of(faults)} {error}"]
    if frames := method_frames(error):
        lines += ["  Traceback (most recent call last):", "".join(traceback.format_list(frames))]
    return "\n".join(lines).rstrip()


@names_keywords
def check_likelihood(
    family: Family, parameters: ArrayLike, y: ArrayLike, x: np.ndarray, n_levels: int = 0
) -> None:
    """Compare a likelihood's gradient and information with finite differences of its value.

    Parameters
    ----------
    family
        A likelihood for `kit.likelihood_parameters`.
    parameters
        A point near the maximum, for the intercept and the standardised predictors. There the
        expected information may serve for the observed one, from which it must differ by under 30%.
    y, x
        Some hundreds of targets, and their (rows, predictors) design without an intercept.
    n_levels
        The number of classes, if `y` holds codes.

    Returns
    -------
    None
        A mismatch raises `ConformanceError`.

    Examples
    --------
    >>> x = np.random.default_rng(1).normal(size=(500, 2))
    >>> logit = fcs.kit.Multinomial(np.arange(2), 2, n_coefficients=2)
    >>> fcs.testing.check_likelihood(logit, [0, 1], x.sum(axis=1) > 0, x[:, :1], n_levels=2)
    """
    training, _ = visit_arrays(
        np.asarray(y, float), x, x[:1], np.random.default_rng(0), n_levels=n_levels
    )
    centre, step = np.asarray(parameters, float), 1e-5
    points = centre + step * np.vstack([0 * centre, np.eye(len(centre)), -np.eye(len(centre))])
    sums = [training.total(functools.partial(_sums_at, family, point)) for point in points]
    values, gradients, informations = (np.concatenate(own) for own in zip(*sums, strict=True))
    (up, down), (ahead, behind) = np.split(values[1:], 2), np.split(gradients[1:], 2)
    slopes, observed = (up - down) / (2 * step), (behind - ahead) / (2 * step)
    spreads = np.sqrt(np.abs(observed.diagonal())) + 1e-300
    if not np.abs((gradients[0] - slopes) / spreads).max() < 1e-3:
        name, why = "gradient", f"It is {gradients[0]}, but the slopes of the value are {slopes}."
    elif not np.abs((informations[0] - observed) / np.outer(spreads, spreads)).max() < 0.3:
        name, why = "information", f"It is\n{informations[0]}\nbut minus the Hessian is\n{observed}"
    else:
        return
    raise ConformanceError(type(family).__name__, {name: why}, [f"- {name}: {why}"])


def _sums_at(family: Family, point: np.ndarray, block: Any) -> tuple[np.ndarray, ...]:
    return family.sums(block, point[None], True)
