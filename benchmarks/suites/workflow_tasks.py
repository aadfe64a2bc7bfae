"""What the workflow suite times: each task in Python, and in R where mice has it."""

from typing import NamedTuple

LINEAR, LOGISTIC = "x1 ~ x0 + x2 + x3 + x4 + x8 + x9", "x8 ~ x0 + x1 + x2 + x3 + x4 + x9"


class Code(NamedTuple):
    fcs: str
    R: str | None


SETUP = Code(
    """
import fcs, numpy as np
imp, imp2 = (impute(data, m=5, maxit=4, seed=seed) for seed in (1, 2))
long = imp.complete("long", include=True)
numeric = data.iloc[:, :7]
full = imp.complete(1).iloc[:, :7]
imputed = [table.iloc[:, :7] for table in imp.complete("all")]
extra = full.iloc[:, :2].add_prefix("z")
survival = full[[]].assign(time=full["x1"].abs(), status=(full["x2"] > 0).astype(int))
wider = fcs.cbind(imp, survival.assign(g=(data.index % 50).astype(str).map("g{}".format)))
fit, less = (fcs.with_(imp, fcs.lm(text)) for text in ("x1 ~ x0 + x2 + x3", "x1 ~ x0"))
pooled = fcs.pool(fit)
estimates = fit.tidy()
q, u = np.linspace(1, 2, 5), np.full(5, 0.1)
draws = [{"mean": draws} for draws in np.random.default_rng(1).normal(size=(5, len(data)))]
x1 = data["x1"].to_numpy()
def draw(mean, rng):
    return np.where(np.isnan(x1), rng.normal(mean, 1, len(x1)), x1)
shifted = fcs.sensitivity(imp, fcs.lm("x1 ~ x0"), "x1", [-0.2, 0, 0.2], n_jobs=1)
imp.save(folder + "/run.fcs")
imp.export(folder + "/stacked.csv")
data.to_csv(folder + "/data.csv", index=False)
import contextlib, dataclasses, io, warnings, matplotlib.pyplot, fcs.cli
warnings.simplefilter("ignore")
def drawn(figure):
    figure.savefig(folder + "/plot.png", dpi=72)
    matplotlib.pyplot.close(figure)
def command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert not fcs.cli.main(list(words))
""",
    """
imp <- impute(data, m = 5, maxit = 1, seed = 1)
imp2 <- impute(data, m = 5, maxit = 1, seed = 2)
long <- complete(imp, "long", include = TRUE)
numeric <- data[1:7]
full <- complete(imp, 1)[1:7]
imputed <- lapply(complete(imp, "all"), `[`, 1:7)
extra <- setNames(full[1:2], c("zx0", "zx1"))
survival <- data.frame(time = abs(full$x1), status = as.integer(full$x2 > 0))
wider <- cbind(imp, survival, g = factor(seq_len(nrow(data)) %% 50))
fit <- with(imp, lm(x1 ~ x0 + x2 + x3)); less <- with(imp, lm(x1 ~ x0))
pooled <- pool(fit)
estimates <- summary(fit)
q <- seq(1, 2, length.out = 5); u <- rep(0.1, 5)
saveRDS(imp, file.path(folder, "run.rds"))
write.csv(data, file.path(folder, "data.csv"), row.names = FALSE)
drawn <- function(plot) { png(file.path(folder, "plot.png")); print(plot); dev.off() }
suppressMessages({library(survival); library(lme4); library(broom.mixed)})
""",
)
SUMMARIES = ["flux", "fico", "cc", "ic", "cci", "ici", "ncc", "nic", "quickpred"]
MODELS = [
    ("coxph", "coxph", "Surv(time, status) ~ x0 + x3 + x4", ""),
    ("lmer", "lmer", "x1 ~ x0 + x2 + (1 | g)", ""),
    ("multinom", "nnet::multinom", "x9 ~ x0 + x1", ", trace = FALSE"),
    ("polr", "MASS::polr", "x9 ~ x0 + x1", ", Hess = TRUE"),
]
MAKERS = {
    **{name: name for name in ["blocks", "blots", "formulas", "method", "post", "where"]},
    "predictor_matrix": "predictorMatrix",
    "visit_sequence": "visitSequence",
}
PLOTS = {"densityplot": "", "bwplot": "", "stripplot": "", "xyplot": "x1 ~ x2"}
TASKS = {
    "with_ and pool, lm": Code(
        f"fcs.pool(fcs.with_(imp, fcs.lm({LINEAR!r})))", f"pool(with(imp, lm({LINEAR})))"
    ),
    "with_ and pool, glm": Code(
        f"fcs.pool(fcs.with_(imp, fcs.glm({LOGISTIC!r}, family='binomial')))",
        f"pool(with(imp, glm({LOGISTIC}, family = binomial)))",
    ),
    **{
        f"with_ and pool, {ours}": Code(
            f"fcs.pool(fcs.with_(wider, fcs.{ours}({formula!r})))",
            f"pool(with(wider, {theirs}({formula}{options})))",
        )
        for ours, theirs, formula, options in MODELS
    },
    **{name: Code(f"fcs.{name}(fit, less)", f"{name}(fit, less)") for name in ["D1", "D2", "D3"]},
    "anova": Code("fcs.anova(fit, less)", "anova(fit, less)"),
    "with_, a function": Code("fcs.with_(imp, lambda d: d['x1'].mean())", "with(imp, mean(x1))"),
    "pool": Code("fcs.pool(fit)", "pool(fit)"),
    "pool_syn": Code("fcs.pool_syn(fit)", "pool.syn(fit)"),
    "pool_table": Code("fcs.pool_table(estimates, dfcom=99)", "pool.table(estimates, dfcom = 99)"),
    "pool_scalar": Code("fcs.pool_scalar(q, u)", "pool.scalar(q, u)"),
    "pool_draws": Code("fcs.pool_draws(draws).summary()", None),
    "tidy and glance of fits": Code(
        "fit.tidy(), fit.glance()", "summary(fit); summary(fit, type = 'glance')"
    ),
    "summary, tidy and glance, pooled": Code(
        "fresh = dataclasses.replace(pooled); fresh.summary(), fresh.tidy(), fresh.glance()",
        "summary(pooled); tidy(pooled); glance(pooled)",
    ),
    "contrast": Code("pooled.contrast({'gap': {'x2': 1, 'x3': -1}}).summary()", None),
    "transform": Code("pooled.transform(lambda b: {'ratio': b['x2'] / b['x3']}).summary()", None),
    "mc_errors": Code("pooled.mc_errors()", None),
    "how_many_imputations": Code("fcs.how_many_imputations(fit)", None),
    "pool_r_squared": Code("fcs.pool_r_squared(fit)", "pool.r.squared(fit)"),
    "pool_mean": Code("fcs.pool_mean(imp, 'x1')", "pool(with(imp, lm(x1 ~ 1)))"),
    "pool_proportion": Code("fcs.pool_proportion(imp, 'x8')", None),
    "pool_correlation": Code("fcs.pool_correlation(imp, ['x1', 'x2'])", None),
    "predict_mi": Code("fcs.predict_mi(fit, full)", "predict_mi(fit$analyses, full)"),
    "complete, long": Code(
        "imp.complete('long', include=True)", "complete(imp, 'long', include = TRUE)"
    ),
    "complete, one": Code("fcs.complete(imp, 2)", "complete(imp, 2)"),
    "complete, all": Code("list(imp)", "complete(imp, 'all')"),
    "complete, broad": Code("imp.complete('broad')", "suppressMessages(complete(imp, 'broad'))"),
    "assign": Code(
        "imp.assign(z='x1 * x2')",
        "as.mids(transform(complete(imp, 'long', include = TRUE), z = x1 * x2))",
    ),
    "mice_mids, one iteration": Code(
        "fcs.mice_mids(imp, n_jobs=1, print_flag=False)", "mice.mids(imp, printFlag = FALSE)"
    ),
    "print a Mids": Code("repr(imp)", "capture.output(print(imp))"),
    "attributes of a Mids": Code(
        "dict(imp.imp), imp.where, imp.nmis, imp.chain_mean, imp.chain_var, imp.logged_events", None
    ),
    **{
        f"make_{ours}": Code(f"fcs.make_{ours}(data)", f"make.{theirs}(data)")
        for ours, theirs in MAKERS.items()
    },
    "squeeze": Code("fcs.squeeze(-1, 1)(x1)", "squeeze(full$x1, c(-1, 1))"),
    "list_methods": Code("fcs.list_methods()", None),
    "as_mids": Code("fcs.as_mids(long)", "as.mids(long)"),
    "cbind": Code("fcs.cbind(imp, extra)", "cbind(imp, extra)"),
    "rbind": Code("fcs.rbind(imp, imp2)", "rbind(imp, imp2)"),
    "ibind": Code("fcs.ibind(imp, imp2)", "ibind(imp, imp2)"),
    "filter": Code("fcs.filter(imp, 'x0 > 0')", "filter(imp, x0 > 0)"),
    "nimp": Code("fcs.nimp(imp)", "nimp(imp$where, imp$blocks)"),
    "md_pattern": Code("fcs.md_pattern(data)", "md.pattern(data, plot = FALSE)"),
    "md_pairs": Code("fcs.md_pairs(data)", "md.pairs(data)"),
    **{name: Code(f"fcs.{name}(data)", f"{name}(data)") for name in SUMMARIES},
    "nelsonaalen": Code(
        "fcs.nelsonaalen(survival, 'time', 'status')", "nelsonaalen(survival, time, status)"
    ),
    "ampute": Code("fcs.ampute(full, seed=1)", "ampute(full)"),
    "mcar, given imputations": Code("fcs.mcar(numeric, imputed, seed=1)", "mcar(numeric, imputed)"),
    "little_test": Code("fcs.little_test(numeric)", None),
    "traceplot": Code("drawn(imp.plot(['x1', 'x2']))", "drawn(plot(imp, c('x1', 'x2')))"),
    **{
        name: Code(
            f"drawn(fcs.{name}(imp, {formula or 'x1'!r}))",
            f"drawn({name}(imp, {formula or ('~ x1' if name == 'densityplot' else 'x1 ~ .imp')}))",
        )
        for name, formula in PLOTS.items()
    },
    "plot_pattern": Code("drawn(fcs.plot_pattern(data))", "drawn(length(md.pattern(data)))"),
    "fluxplot": Code("drawn(fcs.fluxplot(data))", "drawn(length(fluxplot(data)))"),
    "forestplot": Code("drawn(fcs.forestplot(pooled))", None),
    "tippingplot": Code("drawn(fcs.tippingplot(shifted))", None),
    "convergence": Code("fcs.convergence(imp)", None),
    "overimpute": Code("fcs.overimpute(imp, 'x1', seed=1)", None),
    "report": Code("imp.report(folder + '/report.html', pooled)", None),
    "save": Code("imp.save(folder + '/run.fcs')", "saveRDS(imp, file.path(folder, 'run.rds'))"),
    "load": Code("fcs.load(folder + '/run.fcs')", "readRDS(file.path(folder, 'run.rds'))"),
    "export, CSV": Code(
        "imp.export(folder + '/long.csv')",
        "write.csv(complete(imp, 'long', include = TRUE), file.path(folder, 'long.csv'))",
    ),
    "export, Parquet": Code("imp.export(folder + '/long.parquet')", None),
    "export, RDS": Code(
        "imp.export(folder + '/long.rds')",
        "saveRDS(complete(imp, 'long', include = TRUE), file.path(folder, 'long.rds'))",
    ),
    **{
        f"export, {program}": Code(
            f"imp.export(folder + '/long.{suffix}')",
            f"haven::write_{suffix}(setNames(complete(imp, 'long', include = TRUE), "
            f"make.names(1:12)), file.path(folder, 'long.{suffix}'))",
        )
        for program, suffix in [("Stata", "dta"), ("SPSS", "sav")]
    },
    "`fcs impute`, one iteration": Code(
        "command('impute', folder + '/data.csv', '--maxit', '1', '-o', folder + '/out.csv')",
        "write.csv(complete(impute(read.csv(file.path(folder, 'data.csv'), stringsAsFactors = "
        "TRUE), maxit = 1), 'long', include = TRUE), file.path(folder, 'out.csv'))",
    ),
    "`fcs pattern`": Code(
        "command('pattern', folder + '/data.csv')",
        "md.pattern(read.csv(file.path(folder, 'data.csv')), plot = FALSE)",
    ),
    "`fcs pool`": Code(
        "command('pool', folder + '/stacked.csv', '--model', 'x1 ~ x0 + x2')",
        "summary(pool(with(as.mids(read.csv(file.path(folder, 'out.csv'), stringsAsFactors = "
        "TRUE, row.names = 1)), lm(x1 ~ x0 + x2))), conf.int = TRUE)",
    ),
    "`fcs report`": Code("command('report', folder + '/run.fcs', '-o', folder + '/a.html')", None),
    "`fcs methods`": Code("command('methods')", None),
    "sensitivity, 5 points": Code(
        "fcs.sensitivity(imp, fcs.lm('x1 ~ x0'), 'x1', [-0.2, -0.1, 0, 0.1, 0.2], n_jobs=1)", None
    ),
    "ipw": Code("fcs.ipw(data, fcs.lm('x1 ~ x0'))", None),
    "compare": Code("fcs.compare(numeric, fcs.lm('x1 ~ x0 + x2'), m=5, seed=1)", None),
    "estimating_equation": Code(
        "fcs.estimating_equation(lambda mean, x: x - mean, draw, {'mean': 0}, seed=1)", None
    ),
    "bayes_lm": Code("fcs.bayes_lm('x1 ~ x0', data, draws=250, m=5, seed=1)", None),
    "censored_mle": Code(
        "fcs.censored_mle('x1 ~ x0', full.assign(x1=full.x1.where(full.x1 > 0)), below=0)",
        "survreg(Surv(pmax(x1, 0), x1 > 0, type = 'left') ~ x0, full, dist = 'gaussian')",
    ),
}
