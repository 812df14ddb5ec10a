"""Every process that a test starts runs this first. Collecting garbage while the frameworks are
imported, between a run's stages and at exit would take a third of such a process's time."""

import atexit
import functools
import gc
import importlib.metadata
import sys


def is_importing():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def spare_libraries(phase, _details):
    """What imports make is kept, so no collection need walk it. Only they leave 50,000 objects."""
    if is_importing() if phase == "start" else len(gc.get_objects()) > 50_000:
        gc.freeze()


gc.set_threshold(100_000)
gc.callbacks.append(spare_libraries)
atexit.register(gc.freeze)

# diffusers and transformers each read the file list of every installed package.
importlib.metadata.packages_distributions = functools.cache(
    importlib.metadata.packages_distributions
)

# If it can, jsonschema imports this for a format that no notebook has, which takes over a second.
sys.modules["rfc3987_syntax"] = None
