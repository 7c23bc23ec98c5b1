"""``sb3-robust export``: the policy of a finished zoo run, as an ONNX file."""

import argparse
from pathlib import Path

from sb3_robust.export import export_onnx
from sb3_robust.zoo.runs import load_run


def main(flags: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="sb3-robust export", description="Write a zoo run's policy, with its normalisation, as one ONNX file."
    )
    parser.add_argument("run", type=Path, help="the run's folder, such as logs/robust_sac/Pendulum-v1_1")
    parser.add_argument("-o", "--output", type=Path, help="the file (default: policy.onnx, in the run's folder)")
    parser.add_argument("--load-best", action="store_true", help="use best_model.zip")
    parser.add_argument(
        "--already-wrapped", action="store_true", help="your program applies the wrappers that the file cannot hold"
    )
    arguments = parser.parse_args(flags)
    output = arguments.output or arguments.run / "policy.onnx"
    model = load_run(arguments.run, arguments.load_best).model
    export_onnx(model, output, already_wrapped=arguments.already_wrapped)
    print(f"Written to {output}. On sampled observations, it gave the model's own actions.")
