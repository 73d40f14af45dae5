"""Lets any Hydra application say ``+recompute=selective`` once recomp_plugin is installed.

Hydra imports this module in every application, so it imports neither torch nor Lightning. It adds
the ``recompute`` group alone: all of ``conf/`` on the search path would put the demo's ``model``,
``data`` and ``trainer`` choices, and its ``config.yaml``, among the application's own.
"""

from __future__ import annotations

import builtins
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from recomp_plugin.demo.app import app_dir

GROUP = "recompute"
BASE = "recompute_base"
SCHEME = "recomp-plugin"


class RecomputeConfigSource(ConfigSource):
    """A view of ``conf/`` with only the ``recompute`` group and, unlisted, its files' base."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        conf = app_dir() / "conf"
        self._choices = sorted(file.stem for file in (conf / GROUP).glob("*.yaml"))
        names = [BASE, *(f"{GROUP}/{choice}" for choice in self._choices)]
        self._files = {name: conf / f"{name}.yaml" for name in names}

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def available(self) -> bool:
        return bool(self._choices)

    def is_group(self, config_path: str) -> bool:
        return config_path.strip("/") in ("", GROUP)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        if file is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        return ConfigResult(
            provider=self.provider,
            path=self.full_path(),
            config=OmegaConf.load(file),
            header={"package": None},
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        folder = config_path.strip("/")
        if folder == "" and results_filter in (None, ObjectType.GROUP):
            return [GROUP]
        if folder == GROUP and results_filter in (None, ObjectType.CONFIG):
            return self._choices.copy()
        return []

    def _file(self, config_path: str) -> Path | None:
        return self._files.get(config_path.strip("/").removesuffix(".yaml"))


class RecomputeSearchPath(SearchPathPlugin):
    """Appends the source, so that an application's own ``recompute/`` files win."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="recomp_plugin", path=f"{SCHEME}://conf")
