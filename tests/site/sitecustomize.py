"""Every process that a test starts runs this first. Collecting garbage while the frameworks are
imported, and again at exit, would take a third of such a process's time."""

import atexit
import gc
import sys

gc.set_threshold(100_000)
atexit.register(gc.freeze)

# If it can, jsonschema imports this for a format that no notebook has, which takes over a second.
sys.modules["rfc3987_syntax"] = None
