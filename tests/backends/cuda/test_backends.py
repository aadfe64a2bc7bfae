"""Each primitive of the array back end against Numba's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fcs.backends.chains import Chains, Rows
from fcs.backends.cpu.backend import CPU
from fcs.backends.protocol import DonorPool, Matching, on_host
from fcs.backends.table import Field, Selection, Table

KEYS = np.array([3, 2**63 + 5, 77], dtype=np.uint64)


def serially(function, cost):
    function(slice(None))


def rows_on(backend, n, share, levels, m=5):
    rng, fields, cells = np.random.default_rng(n), {}, []
    for slot, n_levels in enumerate(levels):
        drawn = (
            rng.integers(n_levels, size=(m + 1, n)) if n_levels else rng.normal(5, 7, (m + 1, n))
        )
        values = np.where(rng.random(n) < 0.25 * (slot > 0), np.nan, drawn[0])
        # The first row is imputed whether it is observed or not.
        own = np.union1d(np.flatnonzero(np.isnan(values)), [0])
        fields[slot] = Field((), values, own, values, n_levels)
        cells.append(drawn[1:, own])
    table, slots = Table(fields, n, backend=backend), np.arange(len(levels))
    chains = Chains(table, np.hstack(cells).astype(float), slots)
    picked = backend.put(np.union1d(np.flatnonzero(rng.random(n) < share), [0, n - 1]))
    members = np.array([4, 0, 1, 2, 3])
    return Rows(chains, Selection(table, picked, slots), table.design(slots), members)


@pytest.mark.parametrize(
    ("n", "share", "levels"),
    [(7, 0.9, [0, 2]), (3000, 0.2, [0, 4, 0, 2, 0]), (700, 0.9, [0, 70, 0, 0, 62])],
)
def test_scores_projections_and_products(backend, n, share, levels):
    backend.block_rows = 500
    ours, theirs = (rows_on(one, n, share, levels) for one in (backend, CPU))
    rng = np.random.default_rng(0)
    beta, vectors = (
        rng.normal(size=(5, 3, ours.n_coefficients)),
        rng.normal(size=(5, 3, ours.n_rows)),
    )

    def results(rows):
        placed = rows.backend.put(vectors)
        (weighted,) = rows.total(lambda block: (block.crossproducts(placed[..., block.span]),))
        sets = np.concatenate([on_host(one) for one in rows.each(lambda b: b.scores(beta))], axis=2)
        sums = rows.project(placed), rows.crossproducts(), rows.backend.totals(placed[:, 1])
        return weighted, sets, on_host(rows.scores(beta[:, 0])), *sums

    for found, expected in zip(results(ours), results(theirs), strict=True):
        assert_allclose(found, expected, atol=1e-9)


def test_noise_categories_and_moments(backend):
    rng, rows = np.random.default_rng(0), np.arange(0, 3000, 3)
    placed, probabilities = backend.put(rows), rng.dirichlet([1, 1, 1], (3, 1000)).swapaxes(1, 2)
    assert_array_equal(on_host(backend.uniforms(KEYS, placed)), CPU.uniforms(KEYS, rows))
    assert_allclose(on_host(backend.normals(KEYS, placed)), CPU.normals(KEYS, rows), atol=1e-13)
    drawn = backend.categories(KEYS, placed, backend.put(probabilities))
    assert_array_equal(on_host(drawn), CPU.categories(KEYS, rows, probabilities))
    cells, counted = rng.normal(1e6, 1, (3, 1000)), rows % 4 > 0
    starts = np.array([0, 700, 700, 702, 1000])
    found = backend.moments(backend.put(cells), starts, backend.put(counted))
    assert_allclose(found, CPU.moments(cells, starts, counted), rtol=1e-8)


@pytest.mark.parametrize("n_donors", [1, 6, 2048, 9001])
@pytest.mark.parametrize("places", [0, 9], ids=["tied", "distinct"])
@pytest.mark.parametrize("how", ["plain", "outwards", "some outwards"])
def test_the_same_donors_are_drawn(backend, n_donors, places, how):
    rng, mask = np.random.default_rng(n_donors), 2**14 - 1
    donors, scores = (
        rng.normal(0, sd, (3, n)).round(places) for sd, n in [(1, n_donors), (2, 700)]
    )
    values, eligible = rng.normal(size=n_donors), rng.random((3, 700)) < 0.5

    def results(one):
        pool = DonorPool.from_ranked(
            one.rank(one.put(donors.copy()), mask, serially), mask, one.put(values)
        )
        outwards = one.put(eligible) if how == "some outwards" else how == "outwards"
        rows, size = one.put(np.arange(5, 705)), min(5, n_donors)
        matching = Matching(size, how != "plain", rows, KEYS, None, outwards, 1.5)
        return pool.ranked, one.match(pool, one.put(scores.copy()), matching, serially)

    for found, expected in zip(results(backend), results(CPU), strict=True):
        assert_array_equal(on_host(found), expected)
