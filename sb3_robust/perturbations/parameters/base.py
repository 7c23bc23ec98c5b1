"""What a parameter of an environment is."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle


class Parameter:
    """
    One number or switch of an unwrapped environment. This base class is a plain attribute.

    What follows from a parameter is worked out from the environment as it was at first, so no write builds on another.

    :ivar nominal: The value that it had then.
    """

    is_in_patterns = True
    """Whether a pattern takes it in. If not, it is shifted only under its own name."""

    def __init__(self, core: Any, name: str) -> None:
        self.core = core
        self.name = name
        self.nominal = self.read()
        self.written: float | None = None
        self._as_stored = self.nominal

    @property
    def is_switch(self) -> bool:
        return isinstance(self.nominal, bool | np.bool_)

    @property
    def unshifted(self) -> float:
        """The value that leaves the environment as it was."""
        return float(self.nominal)

    def read(self) -> Any:
        return getattr(self.core, self.name)

    def check(self, value: float) -> None:
        """Raise a ValueError if the value is impossible."""
        if self.is_switch and value not in (0, 1):
            raise ValueError(f"{self.name} is a switch. Set it to True or False, or to 1 or 0, not {value!r}.")

    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        """
        Why it is known to have no effect at this value, if it is.

        :param others: The lowest values of the parameters that are shifted along with it.
        """
        return None

    def write(self, value: float) -> None:
        """Set it, and then call :meth:`settle`. A switch stays one, and so does an int if the value is whole."""
        self.check(value)
        if self.is_switch:
            value = bool(value)
        elif isinstance(self.nominal, Integral) and math.isclose(value, round(value), rel_tol=1e-12):
            value = round(value)
        self._write(value)
        self.written = value
        self._as_stored = self.read()

    def is_undone(self) -> bool:
        """Whether the environment has put another number in the place of the one that was written."""
        if self.written is None:
            return False
        value = self.read()
        return value is not None and value != self._as_stored

    def settle(self) -> None:
        """Work out what follows from several writes at once."""

    def _write(self, value: float) -> None:
        setattr(self.core, self.name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Pickling builds such an environment anew from its arguments, which loses the value.
        if isinstance(self.core, EzPickle) and self.written is not None:
            self._write(self.written)
            self.settle()


class Gravity(Parameter):
    def check(self, value: float) -> None:
        if value * self.nominal < 0:
            raise ValueError(
                f"{self.name} is {self.nominal:g} here, so {value:g} has the wrong sign and would pull upward. Write "
                f"{-value:g}."
            )


def check_positive(name: str, value: float) -> None:
    if value <= 0:
        raise ValueError(f"{name} must stay above 0, not {value:g}. A scale of 1 is no shift.")
