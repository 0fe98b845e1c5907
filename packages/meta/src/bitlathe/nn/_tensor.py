"""The tensor that a quantized layer shows as its `.weight`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bitlathe._forms import read_form, split_experts, stored_form
from bitlathe._matrix import Matrix, layouts
from bitlathe._modes import is_watched
from bitlathe._weight import QuantizedWeight
from bitlathe.nn import _functions, _reads, _writes

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
"""The dtypes that a quantized tensor can stand for. Files hold an index into this."""

_UNWRAPS_FOR_EXPORT = "torch._functorch._aot_autograd.subclass_parametrization"

# What a compiler must know beyond the inner tensors: forms, experts, transposed, exact and dtype.
_Context = tuple[tuple[str, ...], bool, bool, bool, torch.dtype]


class QuantizedTensor(Tensor):
    """A QuantizedWeight behind the shape and dtype of the float tensor that it replaced.

    Products and look-ups run on the kernels, and any other read dequantizes. A write turns the
    tensor into a float one in place, so that it takes effect on every layer that shares it.
    """

    quantized: QuantizedWeight
    _exact: bool
    _transposed: bool
    """Whether the last two dimensions are [K, N], as in GPT-2's Conv1D."""
    _trains: bool
    _dtype: torch.dtype
    """`requires_grad` and `dtype`, which cost microseconds to read through __torch_function__."""
    _inner_names: list[str]
    """The attributes under which compilers find the weight's tensors."""
    _parent: tuple[QuantizedTensor, QuantizedWeight] | None
    """For a view: the tensor that it is a view of, and the weight which that one held."""

    @staticmethod
    def __new__(cls: type[QuantizedTensor], data: Tensor, requires_grad: bool = False) -> Any:
        """As `Parameter(data, requires_grad)`, which is how accelerate rebuilds a parameter."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def _wrap(
        cls,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        *,
        transposed: bool = False,
        exact: bool = False,
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> QuantizedTensor:
        *experts, n, k = weight.shape
        shape = (*experts, k, n) if transposed else (*experts, n, k)
        # Views of an ordinary tensor must be ordinary, even under inference_mode.
        with torch.inference_mode(False):
            self: QuantizedTensor = Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=dtype, device=weight.device
            )
        _writes.keep_storage_private(cls)
        inner = [tensor for matrix in weight._matrices for tensor in matrix.tensors]
        self._inner_names, self._dtype = [f"_inner{i}" for i in range(len(inner))], dtype
        self.__dict__.update(zip(self._inner_names, inner, strict=True))
        self.quantized, self._transposed, self._exact = weight, transposed, exact
        self._trains, self._parent = False, None
        return self

    def _as_parameter(self) -> torch.nn.Parameter:
        """Marks this new tensor as a frozen parameter."""
        self._is_param = True
        return self  # type: ignore[return-value]

    def _like(
        self, weight: QuantizedWeight | None = None, dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        """A tensor of this one's kind that is no view of it."""
        weight = self.quantized if weight is None else weight
        return self._wrap(
            weight, dtype or self.dtype, transposed=self._transposed, exact=self._exact
        )

    def dequantize(self) -> Tensor:
        """The values, as a new float tensor of this shape and dtype."""
        values = self.quantized.dequantize(self.dtype)
        return values.mT.contiguous() if self._transposed else values

    @property
    def codes(self) -> Tensor:
        return self.quantized.codes

    @property
    def scales(self) -> Tensor:
        return self.quantized.scales

    @property
    def offsets(self) -> Tensor:
        return self.quantized.offsets

    @property
    def perm(self) -> Tensor | None:
        return self.quantized.perm

    @property
    def bits(self) -> int:
        return self.quantized.bits

    @property
    def group_size(self) -> int | None:
        return self.quantized.group_size

    def data_ptr(self) -> int:
        """Tells weights apart, for libraries that find ties by address. No floats lie there."""
        return self.quantized._matrices[0].parts[0].data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a quantized weight has no floats to share; call .dequantize() first")

    def share_memory_(self) -> QuantizedTensor:
        for matrix in self.quantized._matrices:
            for tensor in matrix.tensors:
                tensor.share_memory_()
        return self

    def _own_attributes(self) -> set[str]:
        own = {"quantized", "_transposed", "_exact", "_trains", "_dtype", "_parent", "_is_param"}
        return own | {name for name in self.__dict__ if name.startswith("_inner")}

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if is_watched():
                return _functions.traced(func, args, kwargs or {})
            return _functions.eager(cls, func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if _writes.writes_to(cls, func, args, kwargs or {}):
                return _writes.refuse(func, args)
            return _reads.dispatch(cls, func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        """A compiled model calls this twice for each weight at each step."""
        weight = self.quantized
        names, forms = self._inner_names, weight._forms
        # ExportedProgram.run_decompositions keeps whatever we name as the program's parameters,
        # and nothing but the caller tells it from torch.compile, which wants the fast layout.
        if sys._getframe(1).f_globals.get("__name__") == _UNWRAPS_FOR_EXPORT:
            has_perm = weight._matrices[0].perm is not None
            names = ["codes", "scales", "offsets", *["perm"] * has_perm]
            forms = (stored_form(weight._info, has_perm),) * len(forms)
        return names, (forms, weight._matrix is None, self._transposed, self._exact, self._dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor],
        context: _Context,
        outer_size: Sequence[int] | None,
        outer_stride: Sequence[int] | None,
    ) -> QuantizedTensor:
        forms, experts, transposed, exact, dtype = context
        if "codes" not in inner:
            tensors = [inner[f"_inner{i}"] for i in range(len(inner))]
        elif experts:
            tensors = [tensor[e] for e in range(len(forms)) for tensor in inner.values()]
        else:
            tensors = list(inner.values())
        matrices = []
        for form, parts in zip(map(read_form, forms), split_experts(tensors, forms), strict=True):
            perm = parts.pop() if form.has_perm else None
            matrices.append(Matrix(form.info, layouts[form.layout], tuple(parts), perm))
        weight = QuantizedWeight._of(matrices, experts=experts, forms=forms)
        return QuantizedTensor._wrap(
            weight, dtype, transposed=transposed, exact=exact, strides=outer_stride
        )

    def _stable_hash_for_caching(self) -> str:
        """The key of torch.compile's cache on disk."""
        return repr(
            (self.shape, self.stride(), self.device, self.requires_grad, self.__tensor_flatten__())
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        kind = self.dtype, self._transposed, self._exact, is_parameter, self.requires_grad
        return _unpickle_tensor, (self.quantized, *kind)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, fields = self.__reduce_ex__(None)
        duplicate: Tensor = rebuild(*copy.deepcopy(fields, memo))
        return duplicate

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor(shape={list(self.shape)}, dtype={self.dtype}, bits={self.bits}, "
            f"group_size={self.group_size}, device='{self.device}')"
        )


def _unpickle_tensor(
    weight: QuantizedWeight,
    dtype: torch.dtype,
    transposed: bool,
    exact: bool,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    """Pickles name this function, so it keeps its name and its module."""
    tensor = QuantizedTensor._wrap(weight, dtype, transposed=transposed, exact=exact)
    return (tensor._as_parameter() if is_parameter else tensor).requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_unpickle_tensor])
