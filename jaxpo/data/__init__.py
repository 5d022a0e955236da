"""Sources, rows and tokens. `__init__.pyi` lists the public names, with which a method reads its rows."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
