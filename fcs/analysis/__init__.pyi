from .base import Analysis as Analysis
from .base import Fit as Fit
from .categorical import multinom as multinom
from .categorical import polr as polr
from .cox import coxph as coxph
from .generalized import glm as glm
from .linear import lm as lm
from .mixed import lmer as lmer
