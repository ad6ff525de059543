"""Finding plugins and calling their hooks, so that a broken one breaks only what needs it.

pluggy registers and validates the hooks. We call each implementation ourselves, because pluggy's
own call stops at the first exception and does not say which plugin gave which answer. That is also
why pluggy's wrappers are refused: there is no single call for them to wrap.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import pluggy

from ...specs import HOOK_SPECS, Config, ConfigError, Interceptor, Observer
from ...values import SalvorError, brief, describe_exception

T = TypeVar("T")

HOOK_NAMES = [name for specs in HOOK_SPECS for name in vars(specs) if name.startswith("salvor_")]
_OWN_PACKAGE = "salvor-core"
_DECORATE = {"salvor_tools": "; decorate it with @tool", "salvor_flows": "; decorate it with @flow"}


class PluginClash(SalvorError):
    """Two plugins offer the same thing."""

    code = "plugin_clash"


@dataclass(eq=False)
class Plugin:
    """One plugin that was found, whether or not it loaded."""

    name: str
    package: str | None = None
    version: str | None = None
    module: object = None
    error: str | None = None  # Why it offers nothing, or less than it should.
    usable: bool = True  # False once its lifespan has failed to start.
    intercepts: bool = False  # Whether it has `salvor_interceptors`, even misspelt.

    def __str__(self) -> str:
        return f"{self.package} {self.version}" if self.package else self.name

    def record_failure(self, stage: str, error: BaseException) -> None:
        self.error = self.error or brief(f"{stage}: {describe_exception(error)}", 600)


class Plugins:
    """One runtime's plugins. `allowed` names entry points or packages; the built-ins always load.

    `extra` holds plugin objects, module names and file paths that need no installing.
    """

    def __init__(
        self, config: Config, allowed: Iterable[str] | None = None, extra: Iterable[object] = ()
    ) -> None:
        self.config = config
        self.all: list[Plugin] = []
        self._manager = pluggy.PluginManager("salvor")
        self._registered: dict[int, Plugin] = {}
        self._started = False
        for specs in HOOK_SPECS:
            self._manager.add_hookspecs(specs)
        if allowed is None and (listed := os.environ.get("SALVOR_PLUGINS")) is not None:
            allowed = listed.replace(",", " ").split()
        self._load_installed(None if allowed is None else set(map(_normal, allowed)))
        for source in extra:
            self._load_extra(source)

    def implementations(self, hook: str) -> list[tuple[Plugin, pluggy.HookImpl]]:
        """In calling order: `tryfirst`, unmarked, then `trylast`, each group in load order."""
        impls = getattr(self._manager.hook, hook).get_hookimpls()
        found = [(self._registered[id(impl.plugin)], impl) for impl in impls]
        return sorted(
            found, key=lambda each: (each[1].trylast - each[1].tryfirst, self.all.index(each[0]))
        )

    def call(self, impl: pluggy.HookImpl, **arguments: object) -> Any:
        """Call one implementation with those of the arguments that it asks for."""
        arguments["config"] = self.config
        wanted = (name for name in (*impl.argnames, *impl.kwargnames) if name in arguments)
        return impl.function(**{name: arguments[name] for name in wanted})

    def collect(self, hook: str, kind: type[T], **arguments: object) -> Iterator[tuple[Plugin, T]]:
        """Everything that plugins list for a hook. A plugin that fails is noted and skipped."""
        for plugin, impl in self.implementations(hook):
            try:
                offers = list(self.call(impl, **arguments) or ())
                if strays := [offer for offer in offers if not isinstance(offer, kind)]:
                    advice = _DECORATE.get(hook, "") if callable(strays[0]) else ""
                    raise TypeError(f"{strays[0]!r} is not a {kind.__name__}{advice}")
            except Exception as error:
                plugin.record_failure(hook, error)
            else:
                yield from ((plugin, offer) for offer in offers)

    def one(self, hook: str, what: str, **arguments: object) -> Any:
        """The only answer to a hook, or None. `what` names the thing in a `PluginClash`.

        A `SalvorError` from one plugin is raised only if no other plugin answers.
        """
        answers, refusal = [], None
        for plugin, impl in self.implementations(hook):
            try:
                answer = self.call(impl, **arguments) if plugin.usable else None
            except SalvorError as error:
                refusal = refusal or error
            except Exception as error:
                plugin.record_failure(hook, error)
            else:
                answers += [] if answer is None else [(plugin, answer)]
        if refusal is not None and not answers:
            raise refusal
        return only(answers, what)

    async def start(self, stack: AsyncExitStack) -> None:
        """Enter each plugin's lifespan until `stack` closes, unless that has been done already."""
        if self._started:
            return
        self._started = True
        stack.callback(setattr, self, "_started", False)
        for plugin, impl in self.implementations("salvor_lifespan"):
            try:
                if (lifespan := self.call(impl)) is not None:
                    await stack.enter_async_context(lifespan)
            except Exception as error:
                plugin.record_failure("salvor_lifespan", error)
                plugin.usable = False

    def observers(self) -> Iterator[Observer]:
        for plugin, impl in self.implementations("salvor_observer"):
            try:
                if plugin.usable and (observer := self.call(impl)) is not None:
                    yield observer
            except Exception as error:
                plugin.record_failure("salvor_observer", error)

    def interceptors(self) -> list[Interceptor]:
        """Raises if a plugin that guards calls is broken, since calls would go out unguarded."""
        found: list[Interceptor] = []
        for plugin, impl in self.implementations("salvor_interceptors"):
            try:
                if (listed := self.call(impl)) is None:
                    raise TypeError("it returned None; return a list, even an empty one")
                found += map(checked_interceptor, listed)
            except Exception as error:
                plugin.record_failure("salvor_interceptors", error)
        for plugin in self.all:
            if plugin.intercepts and plugin.error:
                raise ConfigError(
                    f"The interceptors of {plugin} cannot be set up ({plugin.error}), so no call"
                    " may go out. Mend that plugin, or remove it."
                )
        return found

    def failure_note(self) -> str:
        """A sentence that names the broken plugins, to end a "not found" message with."""
        broken = [f"{plugin} ({plugin.error})" for plugin in self.all if plugin.error]
        return f" These plugins are broken: {'; '.join(broken)}." if broken else ""

    def _load_installed(self, allowed: set[str] | None) -> None:
        from importlib_metadata import entry_points

        for point in sorted(entry_points(group="salvor"), key=lambda point: point.name):
            package, version = _package_of(point.dist)
            names = {_normal(point.name), _normal(package or "")}
            if allowed is None or allowed & names or _OWN_PACKAGE in names:
                plugin = Plugin(point.name, package, version)
                self.all.append(plugin)
                try:
                    self._register(plugin, point.load())
                except (Exception, SystemExit) as error:
                    plugin.record_failure("loading", error)

    def _load_extra(self, source: object) -> None:
        named = isinstance(source, str | os.PathLike)
        name = str(source) if named else getattr(source, "__name__", type(source).__name__)
        try:
            plugin = Plugin(name)
            if self._register(plugin, import_source(name) if named else source):
                self.all.append(plugin)
        except Exception as error:
            raise ConfigError(
                f"The plugin {name} could not be loaded: {describe_exception(error)}"
            ) from error

    def _register(self, plugin: Plugin, module: object) -> bool:
        if id(module) in self._registered:
            return False
        plugin.intercepts = any(name.startswith("salvor_inter") for name in dir(module))
        try:
            self._manager.register(module, f"{plugin.name}#{len(self.all)}")
            self._manager.check_pending()  # A misspelt hook would otherwise do nothing, silently.
            self._check_hooks(module)
        except Exception:
            self._manager.unregister(module, f"{plugin.name}#{len(self.all)}")
            raise
        plugin.module = module
        self._registered[id(module)] = plugin
        return True

    def _check_hooks(self, module: object) -> None:
        """Refuse the mistakes that pluggy lets through, with which a hook would do nothing."""
        marked = {caller.name: caller for caller in self._manager.get_hookcallers(module) or ()}
        for name in HOOK_NAMES:
            if name in marked:
                for impl in marked[name].get_hookimpls():
                    if impl.plugin is module:
                        _check_implementation(name, impl)
            # A plugin may subclass a class of specs. What it inherits is no implementation.
            elif (found := getattr(module, name, None)) and not hasattr(found, "salvor_spec"):
                raise TypeError(f"{name} is not marked; decorate it with @hookimpl")
        if not marked:
            raise TypeError("it has no @hookimpl function, such as salvor_tools or salvor_flows")


def _check_implementation(hook: str, impl: pluggy.HookImpl) -> None:
    if inspect.iscoroutinefunction(impl.function):
        raise TypeError(f"{hook} is async; write hooks with a plain `def`")
    if impl.wrapper or impl.hookwrapper:
        option = "wrapper" if impl.wrapper else "hookwrapper"
        raise TypeError(
            f"{hook} has {option}=True, which Salvor does not support; to wrap model and tool"
            " calls, implement salvor_interceptors"
        )


def checked_interceptor(function: Any) -> Interceptor:
    """A plain function would be handed a coroutine in place of the output, and check nothing."""
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise ConfigError(f"An interceptor is an `async def` of (call, proceed), not {function!r}.")
    return cast("Interceptor", function)


def only(offers: list[tuple[Plugin, T]], what: str) -> T | None:
    """The one thing on offer. A clash is reported, never settled by load order."""
    require_started(offers, what)
    for plugin, offer in offers[1:]:
        if offer is not offers[0][1]:
            raise PluginClash(
                f"{what} is offered by both {offers[0][0]} and {plugin}. Leave one of these"
                " plugins out with SALVOR_PLUGINS, or rename what it offers."
            )
    return offers[0][1] if offers else None


def require_started(offers: list[tuple[Plugin, T]], what: str) -> None:
    for plugin, _ in offers:
        if not plugin.usable:
            raise ConfigError(f"{what} comes from {plugin}, which did not start: {plugin.error}")


def import_source(name: str) -> Any:
    """A module by its name, or from a Python file."""
    if not name.endswith(".py"):
        return importlib.import_module(name)
    path = Path(name).resolve(strict=True)
    module_name = path.stem
    while (known := sys.modules.get(module_name)) is not None:
        if getattr(known, "__file__", None) == str(path):
            return known
        module_name += "_"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import its neighbours, as a script can.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def _package_of(distribution: Any) -> tuple[str | None, str | None]:
    """A package's name and version. Finding two lines is much quicker than parsing its metadata."""
    if not distribution:
        return None, None
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
    name, version = (re.search(rf"^{f}: (.*)$", text or "", re.M) for f in ("Name", "Version"))
    return name[1] if name else None, version[1] if version else None


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
