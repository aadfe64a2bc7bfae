"""The table's kernels against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fcs.backends.chains import Chains, Rows
from fcs.backends.cpu import draw_kernels
from fcs.backends.cpu.backend import CPU
from fcs.backends.cpu.ranking import rank
from fcs.backends.table import Field, Selection, Table
from fcs.kit import visit_arrays
from fcs.models.matrix_kernels import ROUNDING

LEVELS = {0: 0, 1: 4, 2: 0, 4: 2, 5: 0, 6: 12, 7: 10, 8: 0}
SLOTS = np.array(list(LEVELS))
KEYS = np.array([3, 2**63 + 5], dtype=np.uint64)


def draw(rng, n_levels, size):
    return rng.integers(n_levels, size=size) * 1.0 if n_levels else rng.normal(50, 7, size)


def make_chains(n, m=3):
    rng = np.random.default_rng(n)
    fields = {}
    for slot, n_levels in LEVELS.items():
        values = np.where(rng.random(n) < 0.25 * (slot > 0), np.nan, draw(rng, n_levels, n))
        fields[slot] = Field((), values, np.flatnonzero(np.isnan(values)), values, n_levels)
    table = Table(fields, n)
    cells = np.hstack([draw(rng, LEVELS[s], (m, len(f.rows))) for s, f in fields.items()])
    return Chains(table, cells, SLOTS), rng


def dense_design(chains, chain):
    table, columns = chains.table, [np.ones(chains.table.n_rows)]
    for slot, field in table.fields.items():
        values = field.values.copy()
        values[field.rows] = chains.cells[chain, table.cells_of(slot)]
        dummies = [values == level for level in range(1, field.n_levels)]
        columns += dummies or [(values - table.centres[slot]) / table.scales[slot]]
    return np.column_stack(columns)


@pytest.mark.parametrize("n", [7, 512, 1300, 20_000])
@pytest.mark.parametrize("share", [0.2, 0.9])
def test_scores_projections_and_products(n, share):
    chains, rng = make_chains(n)
    picked = np.union1d(np.flatnonzero(rng.random(n) < share), [n - 1])
    weights = rng.random((3, len(picked)))
    design = chains.table.design(SLOTS)
    rows = Rows(chains, Selection(chains.table, picked, SLOTS), design, weights=weights)
    beta, vectors = rng.normal(size=(3, rows.n_coefficients)), rng.normal(size=(3, 2, len(picked)))
    scores, projected, products = rows.scores(beta), rows.project(vectors), rows.crossproducts()
    rough = rows.crossproducts(rough=True)
    plain = Rows(chains, Selection(chains.table, np.arange(n), SLOTS), design).crossproducts()
    for k in range(3):
        x = dense_design(chains, k)
        assert_allclose(plain[k], x.T @ x, atol=1e-9)
        x, roots = x[picked], np.sqrt(products[k].diagonal())
        assert (abs(rough[k] - products[k]) <= 5 * ROUNDING * np.outer(roots, roots)).all()
        assert_allclose(rows.dense(k), x[:, 1:], atol=1e-13)
        assert_allclose(scores[k], x @ beta[k], atol=1e-12)
        assert_allclose(projected[k], vectors[k] @ x, atol=1e-10)
        assert_allclose(products[k], x.T * weights[k] @ x, atol=1e-9)


def test_running_products_follow_writes_and_subtract_rows():
    chains, rng = make_chains(1500)
    table = chains.table
    left_out = table.fields[2].rows
    rows = Rows(chains, Selection(table, left_out, SLOTS), table.design(SLOTS))
    chains.products_without(rows, single_precision=False)
    for slot in [1, 2, 4, 6, 1]:
        own = table.fields[slot].rows
        values = draw(rng, LEVELS[slot], (3, len(own)))
        for _ in range(2):  # A repeated write changes nothing.
            chains.write(slot, Selection(table, own, SLOTS), values)
    products, trusted = chains.products_without(rows, single_precision=False)
    assert trusted.all()
    for k in range(3):
        x = np.delete(dense_design(chains, k), left_out, axis=0)
        assert_allclose(products[k], x.T @ x, atol=1e-9)


def test_any_of_many_chains_gets_what_it_would_alone():
    chains, rng = make_chains(700, m=19)
    table, members = chains.table, np.array([18, 3, 8, 7])
    beta, vectors = rng.normal(size=(4, table.design(SLOTS).width)), rng.normal(size=(4, 2, 350))

    def results(own, members, some):
        selection = Selection(table, np.arange(0, 700, 2), SLOTS)
        rows = Rows(own, selection, table.design(SLOTS), members, vectors[some, 0])
        return rows.scores(beta[some]), rows.project(vectors[some]), rows.crossproducts()

    together = results(chains, members, slice(None))
    for k, chain in enumerate(members):
        alone = results(Chains(table, chains.cells[[chain]], SLOTS), None, [k])
        for found, expected in zip(together, alone, strict=True):
            assert_array_equal(found[k], expected[0])


@pytest.mark.parametrize("n_levels", [0, 2, 5, 30])
def test_many_rows_tie_whichever_of_their_cells_are_imputed(n_levels):
    rng, slots = np.random.default_rng(n_levels), np.arange(11)
    row, gaps = rng.integers(n_levels or 200, size=11) * 1.0, rng.random((11, 600)) < 0.4
    fields = {
        j: Field(
            (),
            np.where(gaps[j], np.nan, row[j]),
            np.flatnonzero(gaps[j]),
            np.arange(200.0),
            n_levels,
        )
        for j in range(11)
    }
    table = Table(fields, 600)
    chains = Chains(table, np.tile(row.repeat(gaps.sum(axis=1)), (200, 1)), slots)
    rows = Rows(chains, Selection(table, np.arange(600), slots), table.design(slots))
    scores = rows.scores(rng.normal(size=(200, rows.n_coefficients)))
    assert (scores == scores[:, :1]).all()


def test_a_row_scores_alike_whether_observed_or_imputed():
    values = np.array([[1.1, np.nan, 1.1, 7], [np.nan, 2.3, 2.3, 5]])
    fields = {j: Field((), v, np.flatnonzero(np.isnan(v)), v) for j, v in enumerate(values)}
    table, slots = Table(fields, 4), np.arange(2)
    chains = Chains(table, np.tile([1.1, 2.3], (50, 1)), slots)
    rows = Rows(chains, Selection(table, np.arange(3), slots), table.design(slots))
    scores = rows.scores(np.random.default_rng(0).normal(size=(50, 3)))
    assert (scores == scores[:, :1]).all()


def test_noise_has_its_distribution_and_depends_on_the_row_alone():
    rows = np.arange(20_000)
    uniforms, normals = draw_kernels.uniforms(KEYS, rows), draw_kernels.normals(KEYS, rows)
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normals.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(normals)[0, 1]) < 0.03
    assert abs(np.corrcoef(normals[0, 1:], normals[0, :-1])[0, 1]) < 0.03
    assert_array_equal(draw_kernels.normals(KEYS, rows[5::7].copy()), normals[:, 5::7])


def test_categories_invert_the_cumulative_chances():
    rows = np.arange(500)
    probabilities = (
        np.random.default_rng(0).dirichlet([1, 1, 1, 1], (2, 500)).transpose(0, 2, 1).copy()
    )
    expected = (probabilities.cumsum(axis=1) < draw_kernels.uniforms(KEYS, rows)[:, None]).sum(
        axis=1
    )
    assert_array_equal(draw_kernels.categories(KEYS, rows, probabilities), expected)


def test_moments():
    cells = np.random.default_rng(0).normal(1e6, 1, (2, 30))
    counted = np.arange(30) % 4 > 0
    means, variances = CPU.moments(cells, np.array([0, 10, 10, 12, 30]), counted)
    assert_allclose(means[:, 3], cells[:, 12:][:, counted[12:]].mean(axis=1))
    assert_allclose(variances[:, 0], cells[:, :10][:, counted[:10]].var(axis=1, ddof=1))
    assert np.isnan(means[:, 1]).all()


SCORES = {
    "normal": lambda rng, n: rng.normal(-3, 2, n),
    "skewed": lambda rng, n: rng.lognormal(0, 1, n),
    "wild": lambda rng, n: rng.standard_cauchy(n) ** 9,
    "a few ties": lambda rng, n: rng.normal(size=n).round(3),
    "tied": lambda rng, n: rng.integers(-2, 3, n) * 1.0,
    "zero": lambda rng, n: np.zeros(n),
    "descending": lambda rng, n: np.linspace(1e-200, -1e-200, n),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("n", [1, 999, 1000, 30_001])
def test_ranking_sorts_scores_and_keeps_their_indices(kind, n):
    scores, mask = SCORES[kind](np.random.default_rng(n), 2 * n).reshape(2, n), 2**15 - 1
    ranked = scores.copy()
    rank(ranked, mask)
    order = ranked.view(np.int64) & mask
    assert_array_equal(ranked, np.sort(ranked))
    assert_array_equal(np.sort(order), [np.arange(n)] * 2)
    assert_allclose(np.take_along_axis(scores, order, 1), ranked, rtol=1e-10, atol=1e-280)


def test_copies_that_are_not_kept_give_the_same(monkeypatch):
    def results():
        chains, rng = make_chains(3000)
        own = chains.table.fields[2].rows
        rows = Rows(chains, Selection(chains.table, own, SLOTS), chains.table.design(SLOTS))
        chains.products_without(rows, single_precision=False)
        chains.write(2, rows.selection, draw(rng, 0, (3, len(own))))
        return rows.selection.pieces[0].copy, chains.products_without(rows, single_precision=False)[
            0
        ]

    kept, expected = results()
    monkeypatch.setattr(CPU, "copy_bytes", 0)
    dropped, found = results()
    assert kept is not None
    assert dropped is None
    assert_array_equal(found, expected)


def matched(donor_scores, scores, size, seed=0, bootstrap=True):
    n, r = len(donor_scores), len(scores)
    training, recipients = visit_arrays(
        np.zeros(n), np.zeros((n, 0)), np.zeros((r, 0)), np.random.default_rng(seed)
    )
    pool = training.donors(donor_scores[None].copy())
    return recipients.match(pool, scores[None].copy(), size, bootstrap=bootstrap)[0]


@pytest.mark.parametrize("size", [1, 5, 300, 999])
def test_matching_draws_evenly_from_the_nearest(size):
    rng = np.random.default_rng(size)
    donors, scores = rng.normal(size=300), rng.normal(0, 2, 4000)
    distances = np.abs(scores[:, None] - donors)
    chosen = distances[np.arange(4000), matched(donors, scores, size, bootstrap=False)]
    ranks = (distances < chosen[:, None]).sum(axis=1)
    assert ranks.max() == min(size, 300) - 1
    assert size == 1 or stats.chisquare(np.bincount(ranks)).pvalue > 0.001


def test_the_nearest_are_drawn_under_fresh_bootstrap_weights():
    donors, scores = np.arange(40.0), np.full(4000, 20.1)
    counts = np.array(
        [np.bincount(matched(donors, scores, 5, s), minlength=40) for s in range(300)]
    )
    shares = counts[:, 18:23] / 4000
    assert_allclose(shares.sum(axis=1), 1)
    assert_allclose(shares.mean(axis=0), 0.2, atol=0.03)
    assert shares.var() == pytest.approx(4 / (5**2 * 6), rel=0.15)


def test_tied_donors_are_drawn_under_fresh_bootstrap_weights():
    donors, scores = np.repeat([-1.0, 0.0, 2.0], 20), np.full(4000, 0.1)
    shares = np.array([np.bincount(matched(donors, scores, 5, s), minlength=60) for s in range(60)])
    shares = shares / 4000
    assert not shares[:, :20].any()
    assert not shares[:, 40:].any()
    # A Dirichlet(1, ..., 1) share of 20 has this variance.
    assert shares[:, 20:40].var() == pytest.approx(19 / (20**2 * 21), rel=0.2)
