"""Text to MIDI: scores, tokens and batches for your own loop, and a trained run to play.

docs/midi.md describes every name.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
