"""Draw the manual's pictures into this folder: ``python docs/images/make.py``."""

from pathlib import Path

import fcs

air = fcs.datasets.load("airquality")
imp = fcs.mice(air, m=10, maxit=10, seed=1)
figures = {
    "density": fcs.densityplot(imp),
    "traces": imp.plot(),
    "pattern": fcs.plot_pattern(air),
    "overimpute": fcs.overimpute(imp, seed=1).plot(),
}
for name, figure in figures.items():
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=120)
