"""Keras checkpoints, on Ray Train or without it. docs/keras.md describes these names.

Importing this loads neither Keras nor Ray, so it cannot decide which Keras a program gets.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
