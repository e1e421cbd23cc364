"""Saving and loading models, in SB3's zip format with a version of our own."""

import copy
import inspect
import io
import json
import os
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_tdac.core.files import atomic_write, check_format
from sb3_tdac.core.randomness import make_streams
from sb3_tdac.sb3.legacy import released_module_names

FORMAT_VERSION = 3
_HEADER = "sb3_tdac"
_DROPPED = ("_reward_sum", "_reward_count")  # Formats 1 and 2 kept these sums for the next log dump.


class SavingAlgorithm(BaseAlgorithm):
    """Atomic, versioned saves that hold all of a learner's state, and loads that touch nothing else."""

    _algorithm: ClassVar[str]
    _fixed_settings: ClassVar[tuple[str, ...]] = ("normalize_observations", "normalize_rewards")
    # Arguments that a format version added, with the values that older files behaved as if they had.
    _added_in: ClassVar[dict[int, dict[str, Any]]] = {}
    _streams: dict[str, np.random.Generator]
    _state: Any

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "_state", *(["policy.optimizer"] if self.policy.optimizer_class else [])], []

    def _data_to_save(self) -> dict[str, Any]:
        aliases = {policy_class: alias for alias, policy_class in self.policy_aliases.items()}
        return {
            **self.__dict__,
            # Another thread may be adding to these.
            **{name: copy.copy(getattr(self, name)) for name in ("ep_info_buffer", "ep_success_buffer")},
            "policy_class": aliases.get(self.policy_class, self.policy_class),
            "_streams": {name: stream.bit_generator.state for name, stream in self._streams.items()},
        }

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """
        Save everything that ``learn`` needs to go on. An earlier file at ``path`` stays until the new one is whole.

        :param path: A file name, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save although they are left out by default.
        """
        parameters = self.get_parameters()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ()) | {"policy", "_state"}
        data = {name: value for name, value in self._data_to_save().items() if name not in left_out}
        data[_HEADER] = {"format_version": FORMAT_VERSION, "algorithm": self._algorithm, "attributes": list(data)}
        if not isinstance(path, str | os.PathLike):
            save_to_zip_file(path, data, parameters)
            return
        with atomic_write(path if Path(path).suffix and not Path(path).is_dir() else f"{path}.zip") as file:
            save_to_zip_file(file, data, parameters)

    @classmethod
    def load(
        cls,
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model. The file holds pickles, which can run code: open only files that you trust.

        :param env: Needed only to go on with ``learn``.
        :param custom_objects: Attributes to use in place of the saved ones, which are then not unpickled.
        :param force_reset: False goes on from the saved observation, for an environment that is still live.
        :param kwargs: Constructor arguments to change, such as ``backend``. Only ``seed`` reseeds anything.
        """
        cls._check_keywords(kwargs)
        if isinstance(path, str | os.PathLike):
            path = Path(path) if Path(path).is_file() or not Path(f"{path}.zip").is_file() else Path(f"{path}.zip")
        header = cls._read_header(path)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        data, parameters = cls._read(path, header, {**(custom_objects or {}), **kwargs}, print_system_info)
        if env is not None:
            env = cls._wrap_env(env, data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            if force_reset or env.num_envs != data["n_envs"]:
                data["_last_obs"] = None
            data["n_envs"] = env.num_envs
        model = cls(data.pop("policy_class"), env, device=device, _init_setup_model=False)  # type: ignore[call-arg,arg-type]
        model._restore({**data, **kwargs}, parameters)
        if kwargs.get("seed") is not None:
            model.set_random_seed(kwargs["seed"])
        return model

    @classmethod
    def _read(cls, path: Any, header: dict, changes: dict[str, Any], print_system_info: bool) -> tuple[dict, dict]:
        """The saved attributes, brought up to this format and with the user's changes, and the tensors."""
        if "lr_schedule" in changes:
            changes = {"learning_rate": changes["lr_schedule"], **changes}
        free = {name: value for name, value in changes.items() if name not in cls._fixed_settings}
        with released_module_names():
            data, parameters, _ = load_from_zip_file(
                path, custom_objects=free, device="cpu", print_system_info=print_system_info
            )
        assert data is not None
        if lost := sorted(set(header["attributes"]) - set(data)):
            raise ValueError(
                f"The saved {lost[0]} could not be restored, so the model would not be the one that was saved. "
                f"Make its code importable, or pass custom_objects={{{lost[0]!r}: ...}}."
            )
        del data[_HEADER]
        for version, added in cls._added_in.items():
            if header["format_version"] < version:
                data |= {name: free.get(name, value) for name, value in added.items()}
        for name in changes.keys() & data.keys() - free.keys():
            cls._check_unchanged(name, data[name], changes[name])
        return data, parameters

    @staticmethod
    def _check_unchanged(name: str, old: Any, new: Any) -> None:
        if new != old:
            raise ValueError(
                f"{name} is {old!r}, and the weights were made for that, so it cannot become {new!r}. "
                "Leave it as it is, or build a new model."
            )

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._streams = make_streams(0)
        for name, state in data.pop("_streams", {}).items():
            self._streams[name].bit_generator.state = state
        self.__dict__.update({name: value for name, value in data.items() if name not in _DROPPED})
        for name in ("ep_info_buffer", "ep_success_buffer"):
            if getattr(self, name) is not None:
                setattr(self, name, deque(getattr(self, name), self._stats_window_size))
        self._setup_model()
        try:
            self.set_parameters(parameters)
        except RuntimeError as error:
            raise ValueError(
                f"The saved weights do not fit the model that these arguments build: {error}\n"
                "Leave the networks and their normalisation as they were saved."
            ) from error

    @classmethod
    def _check_keywords(cls, kwargs: dict[str, Any]) -> None:
        signatures = [inspect.signature(base.__init__) for base in cls.__mro__ if issubclass(base, SavingAlgorithm)]
        names = {name for signature in signatures[:-1] for name in signature.parameters}
        names -= {"self", "policy", "env", "kwargs", "arguments", "_init_setup_model"}
        for name in sorted(kwargs.keys() - names):
            raise TypeError(f"{cls.__name__}.load got {name!r}, which is not one of {', '.join(sorted(names))}.")

    @classmethod
    def _read_header(cls, path: Path | io.BufferedIOBase) -> dict[str, Any]:
        """Check the file before anything in it is unpickled."""
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
                header = json.loads(archive.read("data")).get(_HEADER)
        except (zipfile.BadZipFile, KeyError, EOFError, zlib.error, json.JSONDecodeError) as error:
            raise ValueError(
                f"{path} is cut off, damaged or not a saved model, so it cannot be loaded. Use an earlier checkpoint."
            ) from error
        if header is None:
            raise ValueError(
                f"{path} was saved by another algorithm, not {cls.__name__}. Load it with the class that saved it."
            )
        check_format(path, header["format_version"], FORMAT_VERSION)
        if header["algorithm"] != cls._algorithm:
            name = header["algorithm"]
            raise ValueError(f"{path} holds a {name} model, not {cls.__name__}. Load it with {name}.load.")
        return header
