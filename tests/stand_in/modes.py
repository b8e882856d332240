"""CUDA's rules, applied to the calls that Python makes and to the operators behind them."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in.machine import HOST, memory, on_gpu, place, put, tensors_in

# Their result, or its shape, must be known on the host.
READS = {"_local_scalar_dense", "is_nonzero", "equal", "_linalg_check_errors"}
READS |= {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Calls(TorchFunctionMode):
    """Answers questions about devices, and takes ``cuda`` out of the arguments."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda") and not args[0].is_meta:
            return self._move(name, *args, **kwargs)
        if name == "__deepcopy__":
            return put(function(*args, **kwargs), place(args[0]))
        if name in ("tolist", "numpy", "__array__") and on_gpu(args[0]):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"A tensor on {place(args[0])} cannot be converted to NumPy.")
            self._machine.transfer(args[0], HOST)
        target = kwargs.get("device")
        target = None if target is None else self._machine.resolve(target)
        if target is not None and target.type == "cuda":
            kwargs["device"] = HOST
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self._from_data(function, args, kwargs, target)
        # A factory's operator does not know the device that it was asked for.
        self._machine.making = target
        try:
            result = function(*args, **kwargs)
        finally:
            self._machine.making = None
        return put(result, target or HOST) if target or not tensors_in(args, kwargs) else result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return place(tensor) if name == "device" else name == "is_cuda"
        return getter(tensor)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        target, dtype = (args[0] if args else name), None
        if name == "to" and torch.is_tensor(target):
            target, dtype = place(target), target.dtype
        elif name == "to":
            target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        target = place(tensor) if target is None else self._machine.resolve(target)
        if target is not None and target.type == "meta":
            return tensor.to(target, dtype)
        if place(tensor) in (None, target):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._machine.transfer(tensor, target)
        return put(tensor.to(dtype or tensor.dtype, copy=True), target)

    def _from_data(self, function, args, kwargs, target):
        *owner, data = args[:2] if function.__name__ == "new_tensor" else args[:1] or [None]
        source = place(data) if torch.is_tensor(data) else HOST
        target = target or (place(owner[0]) if owner else source)
        result = function(*args, **kwargs)
        if source in (None, target):
            return put(result, target)
        self._machine.transfer(result, target)
        return put(result.clone(), target)


class Operators(TorchDispatchMode):
    """Refuses mixed devices, places each result, and records into a graph."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def _device(self, operator, inputs):
        """The device on which the operator runs."""
        name, places = operator.overloadpacket.__name__, {place(t) for t in inputs} - {None}
        if len(places) < 2:
            return None if name == "lift_fresh" or not places else places.pop()
        if name in ("copy_", "_foreach_copy_"):
            self._machine.transfer(inputs[-1], place(inputs[0]))
            return place(inputs[0])
        if name in INDEXING and on_gpu(inputs[0]):
            if any(place(t) == HOST and t.ndim for t in inputs):
                self._machine.transfer(inputs[1], place(inputs[0]))
            return place(inputs[0])
        scalars = all(t.ndim == 0 for t in inputs if place(t) == HOST)
        writes_host = operator._schema.is_mutable and place(inputs[0]) == HOST
        elementwise = torch.Tag.pointwise in operator.tags or "fill" in name
        if len(places - {HOST}) == 1 and scalars and elementwise and not writes_host:
            return (places - {HOST}).pop()
        found = [f"{tuple(t.shape)} on {place(t)}" for t in inputs]
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator} {found}")

    def _draws_on_a_gpu(self, operator, device):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return is_random and (self._machine.making or device) not in (None, HOST)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs, graph = tensors_in(args, kwargs), self._machine.graph
        device = self._device(operator, inputs)
        masked = name in INDEXING and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        checks_scale = name == "normal" and torch.is_tensor(args[1])
        if device not in (None, HOST) and (name in READS or masked or checks_scale):
            self._machine.outside_capture(f"Reading a value on the host, as {operator} does,")
        writes = operator._schema.is_mutable or "batch_norm" in name  # it declares no writes
        if graph and writes:
            graph.protect(inputs)
        with self._machine.drawing() if self._draws_on_a_gpu(operator, device) else nullcontext():
            result = operator(*args, **kwargs)
        known = {memory(t)._cdata for t in inputs}
        created = [None if memory(t)._cdata in known else t for t in tensors_in(result)]
        put(created, device)
        launched = writes or any(t is not None for t in created)
        if graph and launched and device != HOST and torch.Tag.inplace_view not in operator.tags:
            graph.add(operator, args, kwargs, created)
        return result
