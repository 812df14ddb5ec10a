"""Another Python process with the same Tunebook and the same credentials."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path


def python(code: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment for another process that runs this code."""
    # The same Tunebook as here, even where it was found through a change to sys.path.
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n{code}"
    # Jupyter's inline backend is of no use outside a kernel.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    if "google.colab" in sys.modules:  # where only the kernel can read the token, a Secret
        from huggingface_hub import get_token

        environment |= {"HF_TOKEN": token} if (token := get_token()) else {}
    if fsspec := sys.modules.get("fsspec"):  # whose options a notebook may have set
        for scheme, options in fsspec.config.conf.items():
            with suppress(TypeError):  # a mirror that needs these has been refused
                environment[f"FSSPEC_{scheme.upper()}"] = json.dumps(options, default=os.fspath)
    # -P: a file of the user's called torch.py or random.py is not ours to import.
    return [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", code], environment
