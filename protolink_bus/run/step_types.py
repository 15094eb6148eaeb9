"""`run.step` as a type checker sees it. `python -m scripts.step_types` writes this file.

A ParamSpec admits no keyword beside its own. So a call that has both our options and the function's keywords takes an
overload for its number of positional arguments, in which `_` keeps a further one from passing for an option.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate, Never, ParamSpec, Protocol, TypeVar, TypeVarTuple, cast, overload

from protolink_bus.backoff import RetryPolicy

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")


class StepMethod(Protocol):
    @overload
    async def __call__(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def __call__(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[[*Ts], T],
        /,
        *args: *Ts,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[P, Awaitable[T]],
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[P, T],
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, P], Awaitable[T]],
        a: A,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, P], T],
        a: A,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, P], Awaitable[T]],
        a: A,
        b: B,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, P], T],
        a: A,
        b: B,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, P], Awaitable[T]],
        a: A,
        b: B,
        c: C,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, P], T],
        a: A,
        b: B,
        c: C,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, D, P], Awaitable[T]],
        a: A,
        b: B,
        c: C,
        d: D,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, D, P], T],
        a: A,
        b: B,
        c: C,
        d: D,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, D, E, P], Awaitable[T]],
        a: A,
        b: B,
        c: C,
        d: D,
        e: E,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        name: str,
        function: Callable[Concatenate[A, B, C, D, E, P], T],
        a: A,
        b: B,
        c: C,
        d: D,
        e: E,
        _: Never = ...,
        /,
        idempotent: bool = ...,
        capabilities: Sequence[str] = ...,
        retry: RetryPolicy = ...,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...


def typed_step(method: Callable[..., Any]) -> StepMethod:
    return cast(StepMethod, method)
