"""Use an optimized implementation only after it has matched the reference implementation."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from detectors.structures import is_tensor

if TYPE_CHECKING:
    from torch import Tensor


logger = logging.getLogger(__name__)
Output = TypeVar("Output")


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples, lists and mappings, in order."""
    if is_tensor(value):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_tensors(item)


def get_tensor_shapes(*arguments: Any) -> Hashable:
    """Return the shapes of all tensors in `arguments`, as a cache key."""
    return tuple(x.shape for x in iter_tensors(arguments))


def get_constant_key(*arguments: Any) -> Hashable:
    """Return one cache key for all inputs, so that a fast path is verified only once."""
    return None


def get_argument_key(*arguments: Hashable) -> Hashable:
    """Return `arguments` as the cache key, for a fast path that builds its own test input."""
    return arguments


def is_close(actual: Any, expected: Any, tolerance: float = 0.02) -> bool:
    """Return whether each tensor's relative error, in the L2 norm, is within `tolerance`.

    Half precision changes single values by far more than that, while a bug changes many values.
    """
    if get_tensor_shapes(actual) != get_tensor_shapes(expected):
        return False
    for actual_tensor, expected_tensor in zip(
        iter_tensors(actual), iter_tensors(expected), strict=True
    ):
        actual_tensor, expected_tensor = (
            x.detach().float() for x in (actual_tensor, expected_tensor)
        )
        error, magnitude = (actual_tensor - expected_tensor).norm(), expected_tensor.norm()
        if not error.isfinite():  # masking takes several times as long, so it is not the default
            if not actual_tensor.isfinite().equal(finite := expected_tensor.isfinite()):
                return False
            error = (actual_tensor - expected_tensor).where(finite, 0).norm()
            magnitude = expected_tensor.where(finite, 0).norm()
        if error > tolerance * magnitude + 1e-6:
            return False
    return True


class FastPath(Generic[Output]):
    """Calls `fast_fn` in place of `reference_fn`, after comparing them once per cache key.

    If they differ, or `fast_fn` ever raises, a warning is logged and `reference_fn` is used from
    then on. Errors of `reference_fn` are not caught.

    Args:
        name: the subject of that warning, such as "Graph replay".
        compare_fn: takes the fast output and the reference output.
        cache_key_fn: takes the arguments. `fast_fn` must treat inputs with one key alike.
        preserve_state: a context that undoes side effects, such as on BatchNorm running stats or
            a random generator. It surrounds each of the two compared calls.
    """

    def __init__(
        self,
        name: str,
        fast_fn: Callable[..., Output],
        reference_fn: Callable[..., Output],
        *,
        compare_fn: Callable[[Output, Output], bool] = is_close,
        cache_key_fn: Callable[..., Hashable] = get_tensor_shapes,
        preserve_state: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.name, self.is_enabled = name, True
        self._fast_fn, self._reference_fn, self._compare_fn = fast_fn, reference_fn, compare_fn
        self._cache_key_fn, self._preserve_state = cache_key_fn, preserve_state
        self._verified_keys: set[Hashable] = set()

    def is_verified(self, *arguments: Any) -> bool:
        """Return whether `fast_fn` may be used for `arguments`, comparing it first if needed."""
        if self.is_enabled and (key := self._cache_key_fn(*arguments)) not in self._verified_keys:
            self._verify_output(arguments)
            self._verified_keys.add(key)
        return self.is_enabled

    def __call__(self, *arguments: Any) -> Output:
        if self.is_verified(*arguments):
            try:
                return self._fast_fn(*arguments)
            except Exception as error:  # compilers and drivers raise many exception types
                self._disable(_describe_failure(error))
        return self._reference_fn(*arguments)

    def _verify_output(self, arguments: tuple[Any, ...]) -> None:
        with self._preserve_state():
            expected = self._reference_fn(*arguments)
        try:
            with self._preserve_state():
                is_equal = self._compare_fn(self._fast_fn(*arguments), expected)
        except Exception as error:
            self._disable(_describe_failure(error))
        else:
            if not is_equal:
                self._disable("its result differed from the reference")

    def _disable(self, reason: str) -> None:
        self.is_enabled = False
        logger.warning(
            "%s is disabled because %s. Using the reference implementation.", self.name, reason
        )


def _describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:160]
    return f"it failed ({type(error).__name__}: {first_line})"
