"""What can be learned about a user's callable: its parameters, hints, docstring and kind."""

import functools
import inspect
import math
import re
import sys
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine
from inspect import Parameter
from typing import Any

from typing_extensions import Unpack, is_typeddict

from ..log import Suspend
from ..specs import ToolCall
from ..values import InvalidValue, clean_text, describe_exception, typed_dict_keys

_NAMES_TOOL_CALL = re.compile(r"""(['"]|(\w+\.)?Optional\[|None *\| *)*(\w+\.)*ToolCall\b""")
# Left to guess the style, the parser takes any line that starts with `:` or `@` for a section.
_STYLE = re.compile(
    r"^(?:(?P<GOOGLE>(?:Args|Arguments|Parameters|Returns|Raises):$)"
    r"|(?P<NUMPYDOC>(?:Parameters|Returns|Raises)\n-+$)"
    r"|(?P<REST>:(?:param|returns?|raises)\b))",
    re.MULTILINE,
)


class Function:
    """A function, method, partial or callable object. `title` names it in errors."""

    def __init__(self, call: Callable[..., Any], title: str) -> None:
        self.call, self.title = call, title
        try:
            signature = inspect.signature(call)
        except (TypeError, ValueError):
            raise InvalidValue(f"{title} must be a Python function, not {call!r}") from None
        layers = layers_of(call)
        self._inner, self._returns = layers[-1], signature.return_annotation
        # An argument that a partial has fixed may be a credential, so the model must not see or set
        # it.
        self.fixed = {k for f in layers if isinstance(f, functools.partial) for k in f.keywords}
        self.parameters = {k: p for k, p in signature.parameters.items() if k not in self.fixed}
        self.fixed |= inspect.signature(self._inner).parameters.keys() - self.parameters.keys()
        code = [f for f in layers if inspect.isfunction(f)] or layers
        if inspect.isgeneratorfunction(code[0]) or inspect.isasyncgenfunction(code[0]):
            raise InvalidValue(f"{title} is a generator; return the whole result instead")
        self.is_async = inspect.iscoroutinefunction(code[0])
        # A lambda, or a plain wrapper around an `async def`, may hand back something to await.
        self.may_await = any(
            inspect.iscoroutinefunction(f) or getattr(f, "__name__", "") == "<lambda>" for f in code
        )
        self.scope = self._local_names()

    def named(self, *kinds: object) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.kind in kinds]

    def is_required(self, name: str) -> bool:
        return self.parameters[name].default is Parameter.empty

    def hint(self, name: str) -> Any:
        """One parameter's type. It is resolved alone, so other hints that cannot be do no harm."""
        try:
            return self._resolve(self.parameters[name].annotation)
        except Exception as error:
            raise self._unresolved(name, error) from None

    def unpacked(self, name: str) -> tuple[dict[str, Any], set[str]] | None:
        """For `**name: Unpack[Keys]`, the type of each key and those that may be left out."""
        try:
            hint = self.hint(name)
        except InvalidValue:
            if "Unpack[" in str(self.parameters[name].annotation):
                raise
            return None
        if typing.get_origin(hint) not in (typing.Unpack, Unpack):
            return None
        (keys,) = typing.get_args(hint)
        if not is_typeddict(typing.get_origin(keys) or keys):
            raise InvalidValue(f"**{name} of {self.title} must unpack a TypedDict, not {keys!r}")
        try:
            return typed_dict_keys(keys, self.scope)
        except NameError as error:
            raise self._unresolved(name, error) from None

    def return_hint(self) -> Any:
        """The type of its output, or `Any` if that is not declared or cannot be resolved."""
        try:
            hint = self._resolve(self._returns)
        except Exception:
            return Any
        if typing.get_origin(hint) in (Awaitable, Coroutine):
            hint = typing.get_args(hint)[-1]
        # After a `Suspend`, the output is whatever a person answered.
        return Any if Suspend in (hint, *typing.get_args(hint)) else hint

    def mentions(self, name: str) -> bool:
        """Whether its own code refers to this global or attribute."""
        return name in getattr(getattr(self._inner, "__code__", None), "co_names", ())

    def takes_call(self, name: str) -> bool:
        """Whether the parameter is annotated `ToolCall`, whatever its `Deps` may be."""
        annotation = self.parameters[name].annotation
        try:
            return _is_tool_call(self.hint(name))
        except InvalidValue:
            return _is_tool_call(annotation) or bool(_NAMES_TOOL_CALL.match(str(annotation)))

    async def run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call it without blocking the event loop."""
        if self.is_async:
            result = self.call(*args, **kwargs)
        else:
            from anyio import CapacityLimiter, to_thread

            # A timeout abandons the thread. A limiter of our own keeps such threads from filling
            # anyio's.
            call, limiter = functools.partial(self.call, *args, **kwargs), CapacityLimiter(math.inf)
            result = await to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
        while inspect.isawaitable(result):
            result = await result
        return result

    def _unresolved(self, name: str, error: Exception) -> InvalidValue:
        return InvalidValue(
            f"the type of parameter `{name}` of {self.title} cannot be resolved"
            f" ({describe_exception(error)}). Define or import it at the top level of the"
            " module, outside `if TYPE_CHECKING`."
        )

    def _resolve(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        module = getattr(self._inner, "__globals__", {})
        return typing.get_type_hints(holder, module, self.scope, include_extras=True)["it"]

    def _local_names(self) -> dict[str, Any]:
        """The local variables of enclosing functions that string annotations refer to.

        They can be read only while those functions are still running.
        """
        qualname = getattr(self._inner, "__qualname__", "")
        if "." not in qualname:
            return {}
        visible: dict[str, Any] = {}
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            same_module = frame.f_globals is getattr(self._inner, "__globals__", None)
            if same_module and qualname.startswith(frame.f_code.co_qualname + "."):
                visible = {**frame.f_locals, **visible}
            frame = frame.f_back
        found: dict[str, Any] = {}
        annotations = [self._returns, *(p.annotation for p in self.parameters.values())]
        while annotations:
            for name in re.findall(r"\w+", str(annotations.pop())):
                if name in visible and name not in found:
                    found[name] = visible[name]
                    annotations += _hints_written_in(visible[name])
        return found


def _hints_written_in(value: object) -> list[Any]:
    """The hints of a class's fields, or an alias itself. They may name more local variables."""
    if not isinstance(value, type):
        return [value] if typing.get_origin(value) else []
    try:
        return [hint for cls in value.__mro__ for hint in inspect.get_annotations(cls).values()]
    except NameError:  # From Python 3.14, hints that are not text are evaluated here.
        return []


def layers_of(call: Any) -> list[Any]:
    """The callable, and everything it delegates to, down to the function with the hints."""
    if isinstance(call, functools.partial):
        inner = call.func
    elif inspect.ismethod(call):
        inner = call.__func__
    elif hasattr(call, "__wrapped__"):
        inner = call.__wrapped__
    elif inspect.isfunction(method := inspect.getattr_static(type(call), "__call__", None)):
        inner = types.MethodType(method, call)
    else:
        return [call]
    return [call, *layers_of(inner)]


def fixed_arguments(call: Any) -> dict[str, Any]:
    """The arguments that partials have fixed on the way down to the function, by name."""
    fixed: dict[str, Any] = {}
    for layer in reversed(layers_of(call)):
        if isinstance(layer, functools.partial):
            fixed |= dict(zip(inspect.signature(layer.func).parameters, layer.args, strict=False))
            fixed |= layer.keywords
    return fixed


def name_of(call: Any) -> str:
    while isinstance(call, functools.partial) and not hasattr(call, "__name__"):
        call = call.func
    return str(getattr(call, "__name__", type(call).__name__))


def docstring_of(call: Any) -> str | None:
    for layer in layers_of(call):
        doc = vars(layer).get("__doc__") if isinstance(layer, functools.partial) else layer.__doc__
        # Skip the docstring that a dataclass generates.
        if doc and not doc.startswith(f"{type(layer).__name__}("):
            return str(doc)
    return None


def read_docstring(doc: str | None) -> tuple[str, dict[str, str]]:
    """The description, and that of each argument, in Google, NumPy or Sphinx style."""
    text = clean_text(doc or "")
    if (match := _STYLE.search(text)) is None:
        return text, {}
    from docstring_parser import DocstringStyle, ParseError, parse

    try:
        # The parser dedents again. A blank first line keeps it from flattening an opening `Args:`.
        parsed = parse("\n" + _reindent(text), DocstringStyle[str(match.lastgroup)])
    except ParseError:
        return text, {}
    arguments = {p.arg_name.lstrip("*"): clean_text(p.description or "") for p in parsed.params}
    return clean_text(parsed.description or ""), arguments


def _reindent(text: str) -> str:
    first, _, rest = text.partition("\n")
    if first not in ("Args:", "Arguments:", "Parameters:") or rest.startswith(" "):
        return text
    return "Args:\n" + "\n".join(f"    {line}" for line in rest.splitlines())


def _is_tool_call(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return any(map(_is_tool_call, typing.get_args(hint)))
    return origin is ToolCall
