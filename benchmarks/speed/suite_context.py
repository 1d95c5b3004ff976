"""The flags and inputs that the suites of `benchmarks.speed.run` share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks import inputs
from benchmarks.timing import TimedCommand, time_alternately
from unisafe_jax.settings import Settings, define_flag


@dataclass(frozen=True)
class SuiteOptions(Settings):
    repeats: int = define_flag(3, "Runs of each command. The median time is reported.", low=1)
    posts: int = define_flag(1000, "Memes to export.", low=10)
    requests: int = define_flag(20_000, "Requests in the server's soak test.", low=5)
    sizes: tuple[int, ...] = define_flag(
        (20_000, 200_000, 2_000_000), "Posts in each store of the size suite.", low=100
    )
    kills: int = define_flag(20, "How many times to kill export, and train.", low=1)
    memes: Path | None = define_flag(
        None, "A JSON Lines table with img and text. Default: generated memes."
    )


@dataclass(frozen=True)
class SuiteContext:
    """The argument of every suite.

    Attributes:
        options: The flags.
        directory: A temporary directory for inputs and outputs.
        peak_gflops: The CPU's peak matmul rate.
    """

    options: SuiteOptions
    directory: Path
    peak_gflops: float

    @cached_property
    def paper_store(self) -> Path:
        """A generated store of the size of the paper's data set."""
        return inputs.write_store(self.directory / "store", inputs.PAPER_TRAIN_COUNT)

    def write_memes(self, count: int) -> Path:
        """Writes a table of `count` memes, and returns its path."""
        table_path = self.directory / f"memes{count}" / "posts.jsonl"
        return inputs.write_memes(table_path, count, self.options.memes)

    def time_repeatedly(self, title: str, *commands: TimedCommand) -> None:
        """Prints the median time of each command over --repeats runs."""
        time_alternately(title, commands, self.options.repeats, self.peak_gflops)

    def time_once(self, title: str, *commands: TimedCommand) -> None:
        """Prints the time of one run of each command."""
        time_alternately(title, commands, 1, self.peak_gflops)
