"""immune-cds for notebooks. It fetches and records nothing.

    table = immune_cds.features("export/")
    risks = immune_cds.risks(table, "ici-death-1y")
    cards = immune_cds.cards("patient.json", order=["pembrolizumab"])

`features` and `risks` need the `train` extra. `as_of` is the index time: a datetime, or text such as
"2026-11-05". `settings` are `config` (the service's configuration file) and `models`, `local_codes` and
`time_zone`, which override the file's values.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["InputError", "SiteSettings", "cards", "features", "risks"]

if TYPE_CHECKING:
    from immune_cds.api import InputError, SiteSettings, cards, features, risks
else:
    # The command line imports this package too, and must not pay for loading the API.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("immune_cds.api"), name)

    def __dir__():
        return __all__
