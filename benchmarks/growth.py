"""How an eager WPO update's time and memory grow with ten times the batch, samples or weights."""

from functools import partial

from timing import race, report
from update_speed import make_update

from torchrl_wpo import WPOLoss

make = partial(make_update, task="HalfCheetah", device="cpu")
exact = partial(WPOLoss, fisher="parameters")
calls = {
    "Batch 256, 1 sample, width 256": make(WPOLoss),
    "Batch 2,560": make(WPOLoss, rows=2560),
    "10 samples": make(partial(WPOLoss, num_samples=10)),
    "Width 836 (10× the weights)": make(WPOLoss, width=836),
    'fisher="parameters"': make(exact),
    'fisher="parameters", width 836': make(exact, width=836),
}
report("growth", race(calls, rounds=9, repeats=3))
