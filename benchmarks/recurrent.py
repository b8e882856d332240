"""The final return of examples/recurrent_actor.py, with and without memory, over three seeds.

python benchmarks/recurrent.py
"""

import subprocess
import sys

from learning import HERE
from timing import report


def final_return(*arguments: str) -> int:
    example = HERE.parent / "examples" / "recurrent_actor.py"
    return int(subprocess.check_output([sys.executable, example, *arguments]).split()[-1])


results = {
    name: {f"seed {seed}": final_return(f"--seed={seed}", *flags) for seed in range(3)}
    for name, flags in {"LSTM": [], "The same, wiped at each step": ["--forget"]}.items()
}
report("recurrent", results)
