"""Sharing out the whole table's donors among the partitions, for predictive mean matching.

Partitions count their donors and recipients in bins of the score. Each then gets, bin by bin, a
random share of every partition's donors in proportion to its recipients there. Shares are disjoint,
so a donor serves as many recipients as it would in one table, whatever the order of the rows.
They travel through a butterfly network, in which no task reads more than `FAN_IN` messages.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Client, Future

from fcs.backends.cpu.draw_kernels import subkeys, uniforms
from fcs.backends.partitioned import DonorRequest, follow
from fcs.engine.partitions import donor_kernels as kernels
from fcs.engine.partitions.partition import Partition, PartitionState
from fcs.engine.partitions.tasks import FAN_IN, each, grouped, picked

# A bin's recipients claim this many parts of it, and one part of the bins beside it.
_OWN_CLAIM = 4
# The most donors that travel for each recipient. More would hardly narrow standard errors.
_SUPPLY = 3
_LEAST_DONORS = 32
_BINS = np.arange(kernels.N_BINS)


@dataclass(frozen=True, eq=False)
class Message:
    """Each chain's (score, value) `pairs`, bin after bin; `sizes` is (chains, bins)."""

    pairs: list[np.ndarray]
    sizes: np.ndarray
    keys: np.ndarray

    def __sizeof__(self) -> int:
        return sum(pairs.nbytes for pairs in self.pairs) + self.sizes.nbytes


@dataclass(frozen=True, eq=False)
class _Donors:
    """Each chain's donors in any order: their `scores`, `values` and `bins`."""

    scores: Sequence[np.ndarray]
    values: Sequence[np.ndarray]
    bins: Sequence[np.ndarray]
    sizes: np.ndarray
    keys: np.ndarray

    def __sizeof__(self) -> int:
        return 12 * int(self.sizes.sum())

    def message(self, share: np.ndarray | float = 1.0) -> Message:
        """A random `share` of each bin."""
        rounding, chances = (uniforms(subkeys(self.keys, use), _BINS) for use in range(2))
        kept = np.minimum((share * self.sizes + rounding).astype(np.int64), self.sizes)
        pairs = [np.empty((n + 1, 2)) for n in kept.sum(axis=1)]
        donors = self.scores, self.values, self.bins
        for own in zip(*donors, self.sizes, kept, chances, pairs, strict=True):
            kernels.by_bin(*own)
        return Message(pairs, kept, subkeys(self.keys, 2))


def _offer(
    stream: int,
    request: DonorRequest,
    keys: np.ndarray,
    partition: Partition,
    before: tuple[PartitionState, Any],
) -> tuple[_Donors, np.ndarray]:
    """A partition's donors, and the counts of both sides: (2, chains, bins)."""
    with partition.at(before[0]) as chains:
        training, recipients = chains.sides(stream)
        training = follow(request.subsets, training)
        scores, values = training.scores(request.for_donors), training.y
        wanted = recipients.scores(request.for_recipients)
    counts, bins = np.zeros((2, len(scores), kernels.N_BINS), np.int64), []
    for k, scale in enumerate(zip(request.centres, 1 / request.spreads, strict=True)):
        bins.append(kernels.bins_of(scores[k], *scale, counts[0, k]))
        kernels.bins_of(wanted[k], *scale, counts[1, k])
    keys = keys ^ partition.keys
    return _Donors(list(scores), [values] * len(keys), bins, counts[0], keys), counts


def _claims(donors: np.ndarray, recipients: np.ndarray, least: int) -> np.ndarray:
    """The claims of (chains, bins) recipients on their own bins and the nearest with donors."""
    claims = np.empty_like(recipients)
    for k, (supply, wanting) in enumerate(zip(donors, recipients, strict=True)):
        ends = supply.cumsum()
        first = np.searchsorted(ends, ends - supply - least, "right")
        after = np.minimum(np.searchsorted(ends, ends + least) + 1, len(ends))
        beside = wanting * np.where(supply < least, _OWN_CLAIM, 1)
        edges = np.bincount(first, beside, len(ends) + 1) - np.bincount(
            after, beside, len(ends) + 1
        )
        claims[k] = edges.cumsum()[:-1] - beside + _OWN_CLAIM * wanting
    return claims


def _fractions(total: np.ndarray, recipients: np.ndarray, least: int) -> np.ndarray:
    """The part of each bin's donors in the whole table that some recipients get."""
    donors = np.maximum(total[0], 1)
    claims, everyone = (_claims(total[0], own, least) for own in (recipients, total[1]))
    wanted = _SUPPLY * np.maximum(total[1], everyone / (_OWN_CLAIM + 2))
    fair = claims / np.maximum(everyone, 1) * np.minimum(wanted / donors, 1)
    return np.clip(fair, np.minimum(least * (claims > 0) / donors, 1), 1)


def _thinned(least: int, offer: tuple[_Donors, np.ndarray], total: np.ndarray) -> Message:
    return offer[0].message(_fractions(total, total[1], least))


@dataclass(frozen=True, eq=False)
class Claim:
    """What member `place` of a group, whose members have `counts`, takes from its `messages`."""

    messages: list[Message]
    counts: list[np.ndarray]
    total: np.ndarray
    place: int
    least: int

    def _ranges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each message, how many of each bin's donors to skip, and how many to take."""
        recipients = np.array([counts[1] for counts in self.counts])
        group, earlier = recipients.sum(axis=0), recipients[: self.place].sum(axis=0)
        held = _fractions(self.total, group, self.least)
        own = _fractions(self.total, recipients[self.place], self.least)
        before, whole = (_claims(self.total[0], some, self.least) for some in (earlier, group))
        skip, share = before / np.maximum(whole, 1), own / np.where(held > 0, held, 1)
        for message in self.messages:
            # All who cut from a message share one random rounding, so their shares are disjoint.
            rounding = uniforms(message.keys, _BINS)
            skipped = (skip * message.sizes + rounding).astype(np.int64)
            taken = ((skip + share) * message.sizes + rounding).astype(np.int64) - skipped
            yield skipped, np.where(share < 1, np.minimum(taken, message.sizes), message.sizes)

    def donors(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Each chain's scores and values, (2, donors), bin after bin; and the bins' sizes."""
        ranges = list(self._ranges())
        sizes = np.sum([taken for _, taken in ranges], axis=0)
        donors, places = [np.empty((2, n)) for n in sizes.sum(axis=1)], sizes.cumsum(axis=1) - sizes
        for message, (skipped, taken) in zip(self.messages, ranges, strict=True):
            for own in zip(
                message.pairs, message.sizes, skipped, taken, places, donors, strict=True
            ):
                kernels.cut(*own)
            places += taken
        return donors, sizes


def _passed_on(fields: list[Any]) -> Message:
    """Take a share for a group of partitions, and mix its sources for the next cut."""
    claim = Claim(*fields)
    donors, sizes = claim.donors()
    bins = [np.repeat(_BINS.astype(np.uint16), own) for own in sizes]
    scores, values = zip(*donors, strict=True)
    return _Donors(
        scores, values, bins, sizes, subkeys(claim.messages[0].keys, -2 - claim.place)
    ).message()


def exchange_donors(
    client: Client,
    stream: int,
    request: DonorRequest,
    keys: np.ndarray,
    partitions: Sequence[Future],
    states: Sequence[Future],
) -> list[list[Any]]:
    """Return for each partition the fields of its `Claim`, some of them futures."""
    least = max(_LEAST_DONORS, 4 * request.size)
    offers = each(
        client, "offer", functools.partial(_offer, stream, request, keys), partitions, states
    )
    n_stages = max(1, math.ceil(math.log(len(offers), FAN_IN) - 1e-9))
    radix = math.ceil(len(offers) ** (1 / n_stages) - 1e-9)
    tree = [picked(client, offers, 1)]
    for _ in range(n_stages):
        tree.append(each(client, "count", sum, grouped(tree[-1], radix)))
    (total,) = tree.pop()
    thin = functools.partial(_thinned, least)
    held = [each(client, "thin", thin, offers, [total] * len(offers))]
    while True:
        # Each group of partitions holds some messages; each of its members takes from all of them.
        claims = []
        for messages, members in zip(held, grouped(tree.pop(), radix), strict=True):
            width = -(-len(messages) // radix)
            claims += [
                [[messages[at::width], members, total, place, least] for at in range(width)]
                for place in range(len(members))
            ]
        if not tree:
            return [claim for (claim,) in claims]
        messages = each(client, "pass", _passed_on, [claim for own in claims for claim in own])
        held = grouped(messages, len(claims[0]))
