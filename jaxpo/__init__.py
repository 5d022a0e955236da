"""Policy optimization research in JAX.

The names in `__init__.pyi`, and the public names of the modules there, are the whole API. Each is imported on first
use, so that `import jaxpo.losses` brings in little more than JAX.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
