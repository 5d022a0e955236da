"""Built-in rewards, and ways to call any. A reward is a plain function whose parameters name what it needs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
