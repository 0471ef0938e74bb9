"""Wrappers that release 0.1.0 saved name `_load` in this module, so it must stay importable."""

from add_package.api.wrapper import _load as _load
