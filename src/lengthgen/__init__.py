"""Transformer length generalization: trained short, does a model work long, how reliably, and why?

The names in `__all__` are the public interface, and `__init__.pyi` lists them. Submodules are internal.
"""

import lazy_loader

from lengthgen.version import __version__ as __version__

# Each name is imported on first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
