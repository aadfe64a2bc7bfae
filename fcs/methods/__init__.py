"""Imputation methods, one module a family, registered through the same hook as any plugin.

``__init__.pyi`` lists what the families take from each other, which a plugin may take too.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
