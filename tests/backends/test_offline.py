import os

import pytest

from tests.helpers import python, save_config

WATCHED = """
import sys
import tunebook as tb
sys.addaudithook(lambda name, _: name in ("socket.connect", "socket.getaddrinfo") and print(name))
{}
import bitsandbytes, kernels
print("done")
"""


@pytest.mark.slow
@pytest.mark.parametrize("use", ["tb.fit(sys.argv[1], progress=False)", "tb.sample_model('sd15')"])
def test_bitsandbytes_finds_no_way_to_the_hub_as_it_is_imported(tune, tmp_path, use):
    """It looks for one only on some CPUs, so a hook looks wherever its CPU code is imported."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "class Spy:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'bitsandbytes.backends.cpu.ops':\n"
        "            print('closed' if sys.modules.get('kernels', 1) is None else 'open')\n"
        "sys.meta_path.insert(0, Spy)\n"
    )
    config = save_config(tune("sd15", quantize=4, steps=1), tmp_path / "config.json")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    printed = python(WATCHED.format(use), config, cwd=tmp_path, env=environment)
    assert printed.split() == ["closed", "done"]
