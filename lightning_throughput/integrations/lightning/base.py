"""A base class that serves both `lightning.pytorch` and `pytorch_lightning`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def _loaded_callback_classes() -> list[type]:
    return [import_module(name).Callback for name in _LIGHTNINGS if name in sys.modules]


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = (_loaded_callback_classes() or [import_module(_LIGHTNINGS[0]).Callback])[0]


class EitherCallback(Callback):
    """A callback of both packages, without the time that it takes to import the unused one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        cls.join_loaded_lightnings()
        return super().__new__(cls)

    @staticmethod
    def join_loaded_lightnings() -> None:
        if new := [base for base in _loaded_callback_classes() if base not in EitherCallback.__bases__]:
            EitherCallback.__bases__ += tuple(new)
