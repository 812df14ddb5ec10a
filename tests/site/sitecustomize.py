"""Every process that a test starts runs this first. Collecting garbage while the frameworks are
imported, and again at exit, would take a third of such a process's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
