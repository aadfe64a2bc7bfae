"""The order of a run's steps, and the state that its chains pass from sweep to sweep.

An `Engine` says where the steps run: in threads, on a GPU, on an executor or on partitions.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fcs.engine.plan.steps import Derivation, Event, Plan, Step

Memory = dict[str, dict[str, Any]]
"""What one chain's methods carry from visit to visit, by step and group."""

Cells = Mapping[int, Sequence[tuple[np.ndarray, np.ndarray]]]
"""By slot, pairs of rows and their (chains or 1, rows) numbers."""


@dataclass(frozen=True, eq=False)
class ChainState:
    """Where the chains stand after `iteration` sweeps. They are numbered from `first`.

    A cell that `cells` lacks starts from a random observed value, and `is_started` says that no
    warm-up is needed. `events` and `moments` are those of the latest sweeps alone; `moments` holds
    the means, then variances, of the requested cells: (2, sweeps, chains, columns).
    """

    seed: int
    memory: list[Memory]
    cells: Cells = field(default_factory=dict)
    iteration: int = 0
    is_started: bool = False
    first: int = 0
    moments: np.ndarray = field(default_factory=lambda: np.empty((2, 0, 0, 0)))
    events: Sequence[Event] = ()

    def share(self, own: slice) -> "ChainState":
        """The state of some of the chains."""
        cells = {
            slot: [(rows, numbers[own] if len(numbers) > 1 else numbers) for rows, numbers in pairs]
            for slot, pairs in self.cells.items()
        }
        first = self.first + own.start
        return ChainState(
            self.seed, self.memory[own], cells, self.iteration, self.is_started, first
        )

    def after(
        self, memory: list[Memory], cells: Cells, moments: np.ndarray, events: Sequence[Event]
    ) -> "ChainState":
        """The state after the sweeps that gave these."""
        n_sweeps = moments.shape[1]
        return dataclasses.replace(
            self,
            memory=memory,
            cells=cells,
            iteration=self.iteration + n_sweeps,
            is_started=self.is_started or n_sweeps > 0,
            moments=moments,
            events=sorted(events, key=lambda event: (event.it, event.im)),
        )


class Sampler(Protocol):
    """A plan that is set up to run. Its table lasts from one call to the next."""

    def advance(self, state: ChainState, n_sweeps: int, tick: Callable[[int], Any]) -> ChainState:
        """Sweep all chains, and tell `tick` of every step that some number of them have taken."""


Engine = Callable[[Plan, int], AbstractContextManager[Sampler]]
"""Sets up a plan for so many chains."""


def sweeps(
    plan: Plan,
    state: ChainState,
    n_sweeps: int,
    run: Callable[[Step | Derivation, int], None],
    refresh: Callable[[], None] = lambda: None,
) -> Iterator[int]:
    """Run each step with its iteration, and yield the number of each finished sweep, from 0.

    Iteration 0 improves on the random starting values. `refresh` comes before each sweep.
    """
    for derivation in plan.derivations:
        # A resumed run keeps its passive columns, since post may have edited them.
        if not (state.iteration and derivation.slots[0] in state.cells):
            run(derivation, 0)
    if n_sweeps and not state.is_started:
        for step in plan.warm_up:
            run(step, 0)
    for sweep in range(n_sweeps):
        refresh()
        for step in plan.sweep:
            run(step, state.iteration + sweep + 1)
        yield sweep


def run_sweeps(engine: Engine, plan: Plan, state: ChainState, n_sweeps: int) -> ChainState:
    """Set up `plan` and advance its chains, without a pause or a progress bar."""
    with engine(plan, len(state.memory)) as sampler:
        return sampler.advance(state, n_sweeps, lambda steps: None)
