"""Time the product against the baselines in peers/, and print Markdown rows. Use an idle machine.

python -m benchmarks.speed.run [--suites=train,export] [--memes=TABLE.jsonl]
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.probes.hardware import measure_peak_gflops
from benchmarks.speed import encoding_suites, training_suites
from benchmarks.speed.suite_context import SuiteContext, SuiteOptions
from benchmarks.timing import TABLE_HEADER, run_probe
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag

SUITES = {
    "train": training_suites.time_three_seeds,
    "seeds": training_suites.time_sixteen_seeds,
    "scaling": training_suites.time_larger_jobs,
    "startup": training_suites.time_startup,
    "export": encoding_suites.time_export,
    "large": encoding_suites.time_large_model_export,
    "tower": encoding_suites.time_image_towers,
    "serve": encoding_suites.time_serving,
    "presets": encoding_suites.time_presets,
    "finetune": training_suites.time_finetuning,
    "size": training_suites.time_store_sizes,
    "tables": encoding_suites.time_large_tables,
    "ray": encoding_suites.time_engines,
    "kills": training_suites.check_recovery_from_kills,
}


@dataclass(frozen=True)
class Options(Settings):
    suites: tuple[str, ...] = define_flag(
        tuple(SUITES), "The benchmark suites to run.", choices=tuple(SUITES)
    )


command = Command(__doc__, Options, SuiteOptions)


def main(**flags: Any) -> None:
    resolved_flags = ResolvedFlags([Options, SuiteOptions], flags)
    peak_gflops = run_probe(measure_peak_gflops)
    print(f"Peak matmul rate of the CPU: {peak_gflops:.0f} GFLOP/s\n\n{TABLE_HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        context = SuiteContext(resolved_flags[SuiteOptions], Path(directory), peak_gflops)
        for suite_name in resolved_flags[Options].suites:
            SUITES[suite_name](context)


if __name__ == "__main__":
    sys.exit(command.run(main))
