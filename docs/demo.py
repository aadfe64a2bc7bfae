"""Impute New York's air quality data, fit a regression to each imputation, and pool the fits."""

import fcs

air = fcs.datasets.load("airquality")
imp = fcs.mice(air, m=20, seed=1, print_flag=False)
fit = fcs.with_(imp, fcs.lm("log(Ozone) ~ Solar.R + Wind + Temp"))

print(imp, fcs.pool(fit).summary(conf_int=True), sep="\n\n")
