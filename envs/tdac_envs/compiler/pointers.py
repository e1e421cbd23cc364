"""
Pointers that kernels take in place of many arguments.

Numba unpacks every array argument at every call, which costs more than a small update. :func:`pin` unpacks a named
tuple once. Kernels then read its fields by name, as Python does.
"""

from typing import Any

import numpy as np

from tdac_envs.compiler.internals import (
    AttributeTemplate,
    NativeValue,
    OpaqueModel,
    cgutils,
    infer_getattr,
    intrinsic,
    ir,
    lower_getattr_generic,
    register_model,
    typeof,
    typeof_impl,
    types,
    unbox,
)
from tdac_envs.compiler.jit import Kernel, compiling

_BYTES_PER_FIELD = 128  # more than an array of four dimensions takes
_pinners: dict[tuple, tuple[Any, Any]] = {}  # for each layout of a group, the code that pins it and the pointer's type


class PointerType(types.Type):
    """To a named tuple's fields, or to machine code with a signature."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Pointer[{target}]")

    @property
    def key(self) -> Any:
        return self.target

    @property
    def mangling_args(self) -> tuple[str, tuple]:
        return "Pointer", (self.target,) if isinstance(self.target, types.Type) else self.target.args


class Pointer(int):
    """An address. It keeps alive what lies there."""

    numba_type: PointerType
    owners: tuple
    group: Any  # the named tuple, if that is what it points to

    @classmethod
    def to(cls, address: int, target: Any, *owners: Any) -> Any:
        pointer = cls(address)
        pointer.numba_type, pointer.owners = PointerType(target), owners
        return pointer

    def __reduce__(self) -> Any:
        raise TypeError("An address means nothing in another process, so it cannot be pickled or copied.")


register_model(PointerType)(OpaqueModel)
typeof_impl.register(Pointer)(lambda value, _: value.numba_type)
unbox(PointerType)(lambda _, value, unboxer: NativeValue(unboxer.pyapi.long_as_voidptr(value)))


def pin(group: tuple) -> Any:
    """A pointer to a named tuple of arrays, records, numbers, generators and pointers."""
    memory = np.zeros(len(group) * _BYTES_PER_FIELD // 8, np.int64)
    if (layout := (type(group), *map(_layout, group))) not in _pinners:
        _pinners[layout] = _pin.entry_point(group, memory), PointerType(typeof(group))
    write, numba_type = _pinners[layout]
    write(group, memory)
    pointer = Pointer(memory.ctypes.data)
    pointer.numba_type, pointer.owners, pointer.group = numba_type, (memory, group), group
    return pointer


def _layout(value: Any) -> Any:
    """All that decides a field's Numba type. Finding the type itself takes a millisecond for a long record."""
    if isinstance(value, np.ndarray | np.void):
        return type(value), value.dtype, value.ndim, value.flags.num
    # Numba keeps one object for each type, and `_pinners` keeps that alive.
    return id(value.numba_type) if isinstance(value, Pointer) else typeof(value)


def code(compiled: Any) -> Any:
    """A pointer to what Numba has compiled, for :func:`call`. A kernel that named the function could not be cached."""
    with compiling("a function"):
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return Pointer.to(address, compiled.signature, compiled)


def call_code(context: Any, builder: Any, address: Any, signature: Any, inputs: list[Any]) -> tuple[Any, Any]:
    """Emits a call, and returns its status and its result."""
    convention, kinds = context.call_conv, (signature.return_type, signature.args)
    callee = builder.bitcast(address, convention.get_function_type(*kinds).as_pointer())
    return convention.call_function(builder, callee, *kinds, inputs)


@intrinsic
def call(_: Any, function: Any, *arguments: Any) -> Any:
    """Call the :func:`code` of a function. Its exceptions reach Python."""
    target = function.target

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        status, result = call_code(context, builder, values[0], target, cgutils.unpack_tuple(builder, values[1]))
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return target.return_type(function, types.StarArgTuple.from_types(target.args)), emit


@intrinsic
def like(_: Any, template: Any, address: Any) -> Any:
    """A pointer of ``template``'s type to ``address``, which lets an array of integers hold pointers."""
    return template(template, address), lambda _, builder, __, values: builder.inttoptr(values[1], values[0].type)


@infer_getattr
class _Fields(AttributeTemplate):
    key = PointerType

    def generic_resolve(self, pointer: PointerType, name: str) -> Any:
        fields = getattr(pointer.target, "fields", ())
        return pointer.target[fields.index(name)] if name in fields else None


@lower_getattr_generic(PointerType)
def _read_field(context: Any, builder: Any, pointer: PointerType, value: Any, name: str) -> Any:
    index = pointer.target.fields.index(name)
    return builder.load(_slot(context, builder, value, index, pointer.target[index]))


def _slot(context: Any, builder: Any, memory: Any, index: int, kind: Any) -> Any:
    place = builder.gep(memory, [ir.IntType(64)(index * _BYTES_PER_FIELD)])
    return builder.bitcast(place, context.get_value_type(kind).as_pointer())


@intrinsic
def _write_fields(_: Any, group: Any, memory: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = builder.bitcast(context.make_array(memory)(context, builder, values[1]).data, cgutils.voidptr_t)
        for index, (kind, value) in enumerate(zip(group, cgutils.unpack_tuple(builder, values[0]), strict=True)):
            assert context.get_abi_sizeof(value.type) <= _BYTES_PER_FIELD
            if isinstance(kind, types.Array | types.NumPyRandomGeneratorType):
                # The pointer keeps the object alive, so kernels need not count references to it.
                borrowed = cgutils.create_struct_proxy(kind)(context, builder, value)
                borrowed.meminfo = borrowed.meminfo.type(None)
                value = borrowed._getvalue()
            builder.store(value, _slot(context, builder, start, index, kind))
        return context.get_dummy_value()

    return types.none(group, memory), emit


def _pin_group(group: tuple, memory: np.ndarray) -> None:
    _write_fields(group, memory)


_pin = Kernel(_pin_group, _nrt=True)
