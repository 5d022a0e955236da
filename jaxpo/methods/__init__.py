"""Recipes, and the slots that they are made of. A recipe's signature is its command line.

`__init__.pyi` lists the names. Each is imported on first use, so the recipes can import the slots from here, as a
user's own method does.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
