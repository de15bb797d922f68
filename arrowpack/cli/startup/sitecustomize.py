"""Python imports this when it starts. It waits for transformers and torch, and imports nothing."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any

MARKER = "ARROWPACK_RUN"
"""The variable that names a file which the first trainer removes."""
CHECK = "ARROWPACK_RUN_CHECK"
"""The variable that is not empty under `run --check`."""
_STARTS = "train", "evaluate", "predict", "evaluation_loop"
"""The methods that run a trainer's models. A subclass's own `evaluate` calls the last one."""
_NO_TRAINER = (
    "arrowpack: an optimiser has made a step outside a transformers Trainer, and `arrowpack run` "
    "packs and checks only those. In a loop of your own, call "
    "arrowpack.torch.enable_packing(model)."
)
_started: "set[str]" = set()
"""Those of `_STARTS` that this process has called."""


class _Finder:
    """It finds a module as the other finders do, and changes it once it has run."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        change = _CHANGES.get(name)
        if change is None:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                run(module)
                change(module)

            spec.loader.exec_module = exec_module
        return spec


def _change_trainer(module: "Any") -> None:
    import atexit

    for method in _STARTS:
        _wrap_start(module.Trainer, method)
    _wrap_constructors(module.Trainer)
    if os.environ.get(CHECK):
        atexit.register(_say_if_only_evaluated)


def _watch_optimisers(module: "Any") -> None:
    """Tell a loop without a trainer at its first step, and not only at its end."""
    has_told = os.environ.get("LOCAL_RANK", "0") not in ("0", "-1")  # one rank is enough

    def tell(*_: "Any") -> None:
        nonlocal has_told
        if not has_told and "train" not in _started:
            has_told = True
            print(_NO_TRAINER, file=sys.stderr, flush=True)

    module.register_optimizer_step_pre_hook(tell)


_CHANGES = {"transformers.trainer": _change_trainer, "torch.optim.optimizer": _watch_optimisers}


def _say_if_only_evaluated() -> None:
    if _started and "train" not in _started:
        print("arrowpack check: NOT CHECKED: no Trainer has trained.", file=sys.stderr)


def _wrap_start(trainer_class: "Any", name: str) -> None:
    from contextlib import suppress
    from functools import wraps
    from pathlib import Path

    start = getattr(trainer_class, name)

    @wraps(start)
    def start_with_packing(self: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        _started.add(name)
        with suppress(KeyError, OSError):
            Path(os.environ[MARKER]).unlink()
        try:
            from arrowpack.torch.trainers.trainer import check_unless_disabled, enable_unless_done
        except ImportError as error:
            print(f"arrowpack: {sys.executable} runs without packing: {error}.", file=sys.stderr)
        else:
            enable_unless_done(self)
            if name == "train" and os.environ.get(CHECK):
                check_unless_disabled(self)
        return start(self, *args, **kwargs)

    setattr(trainer_class, name, start_with_packing)


def _wrap_constructors(trainer_class: "Any") -> None:
    """A subclass may prepare its datasets in its constructor, as TRL's trainers do."""

    def wrap_subclass(subclass: "Any", /, **options: "Any") -> None:
        super(trainer_class, subclass).__init_subclass__(**options)
        if "__init__" in vars(subclass):
            subclass.__init__ = _checked(subclass.__init__)

    trainer_class.__init_subclass__ = classmethod(wrap_subclass)


def _checked(constructor: "Any") -> "Any":
    from functools import wraps

    @wraps(constructor)
    def construct(self: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        try:
            from arrowpack.torch.trainers.settings import checked_preparation
        except ImportError:  # `train` says so
            return constructor(self, *args, **kwargs)
        with checked_preparation(self, [*args, *kwargs.values()]):
            return constructor(self, *args, **kwargs)

    return construct


def _run_the_users_own() -> None:
    """Python imports only the first module of this name."""
    folder = __file__.rpartition(os.sep)[0]
    sys.path[:] = [path for path in sys.path if path != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_users_own()
