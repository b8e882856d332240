"""Run a script on the stand-in: ``python -m stand_in SCRIPT [ARGUMENT ...]``."""

import runpy
import sys
from pathlib import Path

import torchrl_wpo.train  # noqa: F401  (what it imports must meet the real torch.cuda)
from stand_in import stand_in

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
with stand_in():
    runpy.run_path(sys.argv[0], run_name="__main__")
