"""The ``sb3-robust`` command."""

import argparse
import itertools
import os
import runpy
import sys
import warnings
from importlib import import_module
from types import ModuleType

from gymnasium.error import Error as GymnasiumError

from sb3_robust import __version__
from sb3_robust.zoo import register

_COMMANDS = {
    "plan": "find a policy for a CSV table or log",
    "train": "train an agent, or tune it with -optimize (rl-zoo's flags, and --range NAME=LOW:HIGH)",
    "enjoy": "play a trained agent (rl-zoo's flags)",
    "record_video": "film a trained agent (rl-zoo's flags)",
    "plot_train": "plot the training returns (rl-zoo's flags)",
    "report": "measure the robustness of a finished run, or compare several",
    "sweep": "train over seeds, sets and values of R, and compare",
    "export": "write the policy of a finished run as an ONNX file",
}
_SHOW_TRACEBACK = "SB3_ROBUST_TRACEBACK"


def _show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    print(f"sb3-robust: warning: {message}", file=sys.stderr)


def _with_ranges_as_setting(flags: list[str]) -> list[str]:
    """The zoo has no ``--range``, so it becomes the key ``ranges`` under the zoo's ``-params``."""
    from sb3_robust.cli.shift_flags import as_ranges, parse_range

    if not any(flag.partition("=")[0] == "--range" for flag in flags):
        return flags
    parser = argparse.ArgumentParser(prog="sb3-robust train", add_help=False, allow_abbrev=False)
    parser.add_argument("--range", type=parse_range, nargs="+", action="extend")
    parser.add_argument("-params", "--hyperparams", nargs="+", default=[])
    given, others = parser.parse_known_args(flags)
    return [*others, "-params", *given.hyperparams, f"ranges:{as_ranges(given.range)!r}"]


def _run(command: str, flags: list[str]) -> None:
    if os.getcwd() not in sys.path:  # As under python -m, a module beside the user's config can be named.
        sys.path.append(os.getcwd())
    if command != "plan":
        register()
    if command in ("plan", "report", "sweep", "export"):
        with warnings.catch_warnings():  # It puts showwarning back.
            warnings.showwarning = _show_warning
            import_module(f"sb3_robust.cli.{command}").main(flags)
        return
    if command == "train":
        flags = _with_ranges_as_setting(flags)
    # Later flags win. The zoo's own defaults are PPO, and a folder that it would fill by downloading.
    sys.argv = [f"sb3-robust {command}", "--algo", "robust_q", "-f", "logs", *flags]
    if command == "plot_train":
        import_module("rl_zoo3.plots.plot_train").plot_train()
    elif command == "train":
        import_module("rl_zoo3.train").train()
    else:
        with import_module("sb3_robust.zoo.playback").played_as_trained():
            if command == "enjoy":
                import_module("rl_zoo3.enjoy").enjoy()
            else:
                runpy.run_module("rl_zoo3.record_video", run_name="__main__")


def _is_bad_input(error: Exception) -> bool:
    expected = (ValueError, TypeError, OSError, ImportError, AssertionError, NameError, SyntaxError, GymnasiumError)
    is_misspelt_import = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    return isinstance(error, expected) or is_misspelt_import or type(error).__module__.startswith("yaml.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="sb3-robust",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="commands:\n" + "\n".join(f"  {name:14}{text}" for name, text in _COMMANDS.items()),
        epilog=f"Each command has its own --help. Set {_SHOW_TRACEBACK}=1 to see where an error comes from.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS, metavar="command", help="one of the above")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the command's own")
    arguments = parser.parse_args(argv)
    try:
        _run(arguments.command, arguments.flags)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        # With -P, the zoo closes a progress bar that an earlier error kept from opening.
        if getattr(error, "name", None) == "pbar":
            cause = error.__context__
        else:
            cause = error
        env_ids = [(value,) for flag, value in itertools.pairwise(arguments.flags) if flag == "--env"]
        if isinstance(cause, KeyError) and cause.args in env_ids:
            cause = ValueError(f"No environment {cause} is registered. Name its module with --gym-packages.")
        if not isinstance(cause, Exception) or not _is_bad_input(cause) or os.environ.get(_SHOW_TRACEBACK):
            raise
        message = " ".join(str(cause).split()) or type(cause).__name__
        message = message.replace("already_wrapped=True", "--already-wrapped")
        if isinstance(cause, NameError | SyntaxError):
            message += ". The zoo reads values as Python, so text needs quotes: -params uncertainty_set:\"'action'\""
        sys.exit(f"sb3-robust: error: {message}")
