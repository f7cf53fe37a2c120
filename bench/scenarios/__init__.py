"""One module a feature, each with a function `scenarios(size)`."""

import importlib
import pkgutil

from ..model import Scenario, Size


def declared(size: Size) -> list[Scenario]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [each for name in names for each in importlib.import_module(name).scenarios(size)]
