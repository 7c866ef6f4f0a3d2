"""A second device for machines that have no GPU. Its tensors compute on the CPU, under CUDA's rules.

An operation on tensors of both devices fails, as do `.numpy()` and a CPU generator, and whatever would make
the host wait for a GPU is reported. It cannot be undone, so it needs a process of its own.
"""

import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "pretend"
aten = torch.ops.aten

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
_HALVED = (
    "linear",
    "addmm",
    "mm",
    "bmm",
    "baddbmm",
    "matmul",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
)
_kept = []


class Remote(torch.Tensor):
    """Says that it is on the pretend device, and keeps its values in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    on_wait = staticmethod(lambda: None)

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=torch.device(NAME, 0))
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, kinds, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("a tensor on the device has no numpy array; call .cpu() first")

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"Remote({self.host})"


class _Factories(TorchDispatchMode):
    """Catches the operations that name the device and have no tensor on it."""

    def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _dispatch(operation, args, kwargs):
    family, inputs = operation.overloadpacket, tree_leaves((args, kwargs))
    reads_device = any(isinstance(each, Remote) for each in inputs)
    if family is aten.copy_:
        writes_device = isinstance(args[0], Remote)
    else:
        writes_device = torch.device(kwargs["device"]).type == NAME if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        return operation(*args, **kwargs)
    _apply_the_rules(family, args, kwargs, inputs, reads_device, writes_device)

    host_args, host_kwargs = tree_map_only(Remote, lambda each: each.host, (args, kwargs))
    if writes_device and kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = operation(*host_args, **host_kwargs)
    if not writes_device:
        return args[0] if family is aten.copy_ else result
    result = tree_map_only(torch.Tensor, Remote, result)
    if result is None or not reads_device:
        return result
    return return_and_correct_aliasing(operation, args, kwargs, result)


def _apply_the_rules(family, args, kwargs, inputs, reads_device, writes_device):
    # As with CUDA, a CPU tensor with no dimensions counts as a number.
    strays = [x for x in inputs if isinstance(x, torch.Tensor) and not isinstance(x, Remote) and x.ndim]
    if family in (aten.copy_, aten._to_copy):
        source = args[1] if family is aten.copy_ else args[0]
        queued = kwargs.get("non_blocking") or args[2:3] == (True,)
        waits = isinstance(source, Remote) != writes_device and not queued
    elif family in _INDEXING and isinstance(args[0], Remote):
        indices = [each for each in args[1] if each is not None]
        if any(all(stray is not index for index in indices) for stray in strays):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {family}")
        waits = bool(strays) or any(index.dtype == torch.bool for index in indices)
    elif reads_device and strays and family is not aten._has_compatible_shallow_copy_type:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {family}")
    else:
        waits = family in _READING
    if writes_device and any(isinstance(each, torch.Generator) for each in inputs):
        raise RuntimeError("Expected a generator on the device, but found one on the CPU")
    if waits:
        Remote.on_wait()


def _autocast(operation):
    def in_bfloat16(*args, **kwargs):
        halved = (x.bfloat16() if isinstance(x, Remote) and x.dtype == torch.float32 else x for x in args)
        with torch.autocast(NAME, enabled=False):
            return operation(*halved, **kwargs)

    return in_bfloat16


def install():
    """Returns the device."""
    answers = {
        "is_available": False,  # Otherwise PyTorch takes it for the machine's accelerator, and wants streams.
        "is_initialized": False,
        "_is_in_bad_fork": False,
        "manual_seed_all": None,
        "device_count": 1,
        "current_device": 0,
        "get_amp_supported_dtype": [torch.bfloat16],
    }
    module = types.SimpleNamespace(**{name: lambda *_, a=answer: a for name, answer in answers.items()})
    _setup_privateuseone_for_python_backend(NAME, module)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.utils._foreach_utils._foreach_supported_types.append(Remote)
    others, products = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _HALVED:
        products.impl(name, _autocast(getattr(aten, name)), "AutocastPrivateUse1")
    _kept.extend([others, products, _Factories().__enter__()])
    return torch.device(NAME, 0)
