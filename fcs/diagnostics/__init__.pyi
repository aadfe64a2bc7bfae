from .chains import convergence as convergence
from .chains import effective_size as effective_size
from .chains import rhat as rhat
from .overimputation import Overimputation as Overimputation
from .overimputation import overimpute as overimpute
from .report import write_report as write_report
