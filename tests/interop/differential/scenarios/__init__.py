"""Every public function of the modules here is a scenario, named `module.function`."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable

from ..side import Side

SCENARIOS: dict[str, Callable[[Side], None]] = {
    f"{found.name}.{name}": function
    for found in pkgutil.iter_modules(__path__)
    for module in [importlib.import_module(f"{__name__}.{found.name}")]
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and name[0] != "_"
}
