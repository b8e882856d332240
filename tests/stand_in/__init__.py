"""Two stand-in GPUs for a torch that has none: ``with stand_in() as machine: ...``.

Every value is computed on the CPU, but each storage remembers on which device it is meant to be.
Whatever CUDA would refuse for that reason is refused here. The manual's page on GPUs says what
this can and cannot show.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # it must meet the real torch.cuda

from stand_in.graphs import Graph
from stand_in.machine import Machine
from stand_in.modes import Calls, Operators


def _cuda_module(machine):
    """What replaces the members of ``torch.cuda``."""

    @contextmanager
    def device(chosen):
        before = machine.current
        set_device(chosen)
        try:
            yield
        finally:
            machine.current = before

    def set_device(chosen):
        machine.current = machine.resolve(chosen).index

    def set_sync_debug_mode(mode):
        machine.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    def inert(*args, **kwargs):
        return mock.MagicMock()

    return {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: machine.current,
        "device": device,
        "set_device": set_device,
        "synchronize": lambda *args, **kwargs: machine.outside_capture("Synchronising"),
        "is_current_stream_capturing": lambda: machine.graph is not None,
        "CUDAGraph": lambda: Graph(machine),
        "graph": lambda graph, **options: graph.recording(),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=16 << 30),
        "get_device_name": lambda device=None: "stand-in",
        "is_initialized": lambda: True,
        "manual_seed": machine.seed,
        "manual_seed_all": machine.seed,
        "get_rng_state": lambda device=None: machine.generator,
        "set_rng_state": lambda state, device=None: setattr(machine, "generator", state),
        "get_rng_state_all": lambda: [machine.generator],
        "set_rng_state_all": lambda states: setattr(machine, "generator", states[0]),
        "get_sync_debug_mode": lambda: machine.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "is_bf16_supported": lambda **options: True,
        **dict.fromkeys(["Stream", "Event", "stream", "current_stream"], inert),
    }


@contextmanager
def stand_in():
    machine = Machine()
    group = torch._C._group_tensors_by_device_and_dtype

    def by_claimed_device(*args):
        """Optimisers group their tensors in C++, which knows where they really are."""
        return {
            (lists[0][0].device, key[1]): (lists, at) for key, (lists, at) in group(*args).items()
        }

    class Generator(torch.Generator):
        def __new__(cls, device=None):
            return super().__new__(cls)

        def __init__(self, device=None):
            """It draws on the CPU, whichever device is asked for."""

    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **_cuda_module(machine)),
            mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", by_claimed_device),
            # A torch that was built for CUDA would ask the driver.
            mock.patch.object(torch.accelerator, "current_accelerator", return_value=None),
            mock.patch.object(torch, "Generator", Generator),
            Calls(machine),
            Operators(machine),
        ):
            stack.enter_context(context)
        yield machine
