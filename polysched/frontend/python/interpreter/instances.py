"""Objects that the traced function makes: instances of dataclasses and of the user's classes, and copies of trees."""

import copy
import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Protocol

import numpy as np

from polysched.arguments.trees import built, opened
from polysched.errors import Unsupported
from polysched.frontend.python.outside.guards import MISSING, Guards
from polysched.frontend.python.outside.proxies import class_attribute
from polysched.frontend.python.outside.purity import is_user_function
from polysched.frontend.tracing.queries import is_array, is_number, is_same_value
from polysched.frontend.tracing.recorder import Recorder

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]

_COPIERS = (copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple)
_COPY_HOOKS = ("__copy__", "__deepcopy__", "__setstate__")


class Maker(Protocol):
    recorder: Recorder
    guards: Guards
    unwrap: Callable[[Any], Any]
    are_identical_arguments: Callable[[Any, Any], bool | None]

    def call(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def own(self, value: Any) -> Any: ...
    def check_assignable(self, container: object) -> None: ...


def made_by(maker: Maker, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    """What the call gives, if it is one that makes such an object, and else `MISSING`."""
    if function is OrderedDict or function is SimpleNamespace:
        return maker.own(function(*(maker.call(dict, (arg,), {}) for arg in args), **kwargs))
    if function is dataclasses.replace and len(args) == 1:
        names = [each.name for each in _fields(maker, args[0]) if each.init and each.name not in kwargs]
        return maker.call(type(args[0]), (), {name: maker.attribute(args[0], name) for name in names} | kwargs)
    if any(function is each for each in _COPIERS) and len(args) == 1 and not kwargs:
        return _copied(maker, function, args[0])
    if function is dataclasses.fields and len(args) == 1:
        return _fields(maker, args[0])
    if isinstance(function, MethodType) and getattr(function.__func__, "__module__", None) == "collections":
        return _of_named_tuple(maker, function, args, kwargs)
    if function is object.__setattr__ and len(args) == 3 and not kwargs and not _has_setter(*args[:2]):
        maker.check_assignable(args[0])  # As the `__post_init__` of a frozen dataclass does.
        return function(*args)
    if _is_plain_class(function):
        made = maker.own(object.__new__(function))
        _initialise(maker, made, args, kwargs)
        return made
    return MISSING


def stores_plainly(owner: object, name: str) -> bool:
    """Whether assigning to the attribute runs no code."""
    return inspect.ismethoddescriptor(type(owner).__setattr__) and not _has_setter(owner, name)


def _has_setter(owner: object, name: str) -> bool:
    member = class_attribute(type(owner), name)
    return hasattr(type(member), "__set__") and not inspect.ismemberdescriptor(member)


def _fields(maker: Maker, value: Any) -> tuple[dataclasses.Field[Any], ...]:
    return tuple(maker.guards.result(dataclasses.fields, value if isinstance(value, type) else type(value)))


def _copied(maker: Maker, copier: Any, value: Any) -> Any:
    """For arrays, numbers and trees of those. As in Python, `deepcopy` copies once what it meets twice."""
    copies: dict[int, tuple[object, Any]] = {}

    def item(part: Any) -> Any:
        if copier is copy.deepcopy and id(part) in copies:
            return copies[id(part)][1]
        for other, made in copies.values() if copier is copy.deepcopy and is_array(part) else ():
            if is_same_value(part, other) and maker.are_identical_arguments(part, other):
                return made
        copies[id(part)] = part, whole(maker.unwrap(part))
        return copies[id(part)][1]

    def whole(part: Any) -> Any:
        if is_array(part) or type(part) is np.ndarray:
            return maker.call(np.array, (part,), {})
        if is_number(part) or part is None or isinstance(part, str | Enum):
            return part
        is_record, found = dataclasses.is_dataclass(part), maker.recorder.ownership.opened(part)
        has_hooks = any(is_user_function(class_attribute(type(part), name)) for name in _COPY_HOOKS)
        if found is None or has_hooks:
            raise Unsupported(f"a copy of this {type(part).__name__}", hint="Make a new one from copies of its arrays.")
        if is_record and copier in (dataclasses.asdict, dataclasses.astuple):
            fields = {each.name: item(maker.attribute(part, each.name)) for each in _fields(maker, part)}
            return maker.own(fields) if copier is dataclasses.asdict else tuple(fields.values())
        return maker.own(built(found[0], found[1] if copier is copy.copy else map(item, found[1])))

    if copier in (dataclasses.asdict, dataclasses.astuple) and not dataclasses.is_dataclass(value):
        raise TypeError(f"{copier.__name__} takes a dataclass.")
    return item(value)


def _of_named_tuple(maker: Maker, method: MethodType, args: _Arguments, kwargs: _Keywords) -> Any:
    owner, name = method.__self__, method.__name__
    if name == "_make" and isinstance(owner, type):
        return maker.call(owner, maker.call(tuple, args, kwargs), {})
    if not isinstance(owner, tuple) or args or (found := opened(owner)) is None:
        return MISSING
    container, items = found
    fields = dict(zip(container.keys, items, strict=True))
    if name == "_asdict":
        return maker.own(fields)
    if name == "_replace" and not kwargs.keys() <= fields.keys():
        raise ValueError(f"A {type(owner).__name__} has only the fields {', '.join(map(str, fields))}.")
    return built(container, (fields | kwargs).values()) if name == "_replace" else MISSING


def _is_plain_class(kind: Any) -> bool:
    """Whether calling it only makes an empty object and runs an `__init__` of the user's."""
    if not isinstance(kind, type) or class_attribute(type(kind), "__call__") is not vars(type)["__call__"]:
        return False
    is_plain = class_attribute(kind, "__new__") is object.__new__ and not hasattr(kind, "__del__")
    return is_plain and is_user_function(class_attribute(kind, "__init__"))


def _initialise(maker: Maker, made: Any, args: _Arguments, kwargs: _Keywords) -> None:
    kind = type(made)
    method: FunctionType = maker.guards.attribute(kind, "__init__")
    if not dataclasses.is_dataclass(kind) or method.__code__.co_filename != "<string>":
        maker.call(method, (made, *args), kwargs)
        return
    # The `__init__` that `dataclass` writes has no source.
    _, *parameters = (signature := inspect.signature(method)).parameters.values()
    given = signature.bind(made, *args, **kwargs).arguments
    fields, is_frozen = _fields(maker, kind), class_attribute(kind, "__dataclass_params__").frozen
    for each in fields:
        if not is_frozen and not stores_plainly(made, each.name):
            raise Unsupported(f"making a {kind.__name__}, whose field {each.name} has a setter,")
        if each.name in given:
            object.__setattr__(made, each.name, given[each.name])
        elif each.default_factory is not dataclasses.MISSING:
            object.__setattr__(made, each.name, maker.call(each.default_factory, (), {}))
        elif each.default is not dataclasses.MISSING:
            object.__setattr__(made, each.name, maker.guards.attribute(each, "default"))
    if hasattr(kind, "__post_init__"):
        stored = {each.name for each in fields}
        others = [given.get(each.name, each.default) for each in parameters if each.name not in stored]
        maker.call(maker.guards.attribute(kind, "__post_init__"), (made, *others), {})
