import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    SMALL_MODEL_FLAGS,
    run_command,
    save_clip,
    save_image_model,
    save_text_model,
    save_timm_model,
    write_bare_store,
)
from hypothesis import settings
from servers import KEY, run_server

from encode.embedder import BaseEmbedder
from encode.hub_timeout import cap_etag_timeout
from launch.demo_data import write_demo_dataset
from launch.jax_setup import prepare_jax
from unisafe_jax.posts.embedding_result import OcrResult

# Keeps the tests' many tiny programs out of the user's own cache. A worker has its own, since
# JAX could read an entry that another is still writing.
_CACHE = Path(__file__).parent.parent / ".jax_cache" / os.environ.get("PYTEST_XDIST_WORKER", "all")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"
prepare_jax()
# Tiny models take longer to optimise than to run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# A spin-waiting OpenMP thread would take a core from the other pytest worker.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Some tests download reference models without going through the product.
cap_etag_timeout()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def stub_ocr(request, monkeypatch):
    """OCR finds no text in this process, unless the test is marked `real_ocr`.

    Scoring runs OCR by default, which takes far longer than the tiny models do.
    """
    if not request.node.get_closest_marker("real_ocr"):
        monkeypatch.setattr(BaseEmbedder, "read_words", lambda self, sources: OcrResult())


@pytest.fixture
def interrupt(monkeypatch):
    """Patches a function to raise on one call, counted from 1, and returns its list of calls."""

    def patch_function(owner, name, failing_call, error=KeyboardInterrupt):
        original = getattr(owner, name)
        calls = []

        def count_calls(*arguments, **keywords):
            calls.append(arguments)
            if len(calls) == failing_call:
                raise error
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, count_calls)
        return calls

    return patch_function


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. With `fails`, expects an error message and returns it."""

    def run_cli(name, *flags, fails=False):
        capsys.readouterr()
        status = run_command(name, *flags)
        out, err = capsys.readouterr()
        assert (status != 0) == fails, err
        if fails:
            return err[err.index("Interrupted" if status == 130 else "error: ") :]
        lines = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        return SimpleNamespace(out=out, err=err, lines=lines)

    return run_cli


@pytest.fixture
def train(cli, request, tmp_path):
    """Trains a small run into `tmp_path / name`, by default on the `store` fixture.

    Returns the result of `cli` with the run's `path` added, or with `fails`, the error message.
    """

    def train_run(*flags, store=None, name="run", fails=False):
        store = store or request.getfixturevalue("store")
        paths = (f"--embeddings={store}", f"--out={tmp_path / name}")
        result = cli("train", *paths, *SMALL_MODEL_FLAGS, *flags, fails=fails)
        if not fails:
            result.path = tmp_path / name
        return result

    return train_run


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip") / "model")


@pytest.fixture(scope="session")
def memes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("memes")
    write_demo_dataset(directory, {"train": 100, "dev": 40, "test": 60})
    return directory


@pytest.fixture(scope="session")
def meme_store(tmp_path_factory, memes, tiny_clip):
    out = tmp_path_factory.mktemp("exported") / "store"
    assert run_command("export", f"--data={memes}", f"--out={out}", f"--encoder={tiny_clip}") == 0
    return out


@pytest.fixture(scope="session")
def meme_run(tmp_path_factory, meme_store):
    out = tmp_path_factory.mktemp("trained") / "run"
    flags = (
        f"--embeddings={meme_store}",
        f"--out={out}",
        *SMALL_MODEL_FLAGS,
        "--learning_rate=0.03",
    )
    assert run_command("train", *flags, "--epochs=40") == 0
    return out


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    save_text_model(directory / "first")
    save_text_model(directory / "second", seed=1)
    save_timm_model(directory / "test_resnet")
    save_image_model(directory / "vit")
    return directory


@pytest.fixture(scope="session")
def finetune_flags(models):
    text, image = f"{models}/first,{models}/second", f"{models}/test_resnet,{models}/vit"
    rates = ("--text_learning_rate=0.02", "--vit_learning_rate=0.01", "--cnn_learning_rate=0.003")
    return (f"--text_models={text}", f"--image_models={image}", "--epochs=4", *rates)


@pytest.fixture(scope="session")
def finetuned_run(tmp_path_factory, memes, finetune_flags):
    out = tmp_path_factory.mktemp("finetuned") / "run"
    flags = ("--preset=id4fusion", f"--data={memes}", f"--out={out}", *finetune_flags)
    assert run_command("finetune", *flags) == 0
    return out


@pytest.fixture
def store(tmp_path):
    return write_bare_store(tmp_path / "store")


# Playwright runs an event loop in this thread while it is open, which conflicts with Orbax's.
@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"]).new_page()


@pytest.fixture(scope="session")
def test_posts(memes):
    """The test split as (image, text), by regime."""
    rows = [json.loads(line) for line in (memes / "test.jsonl").read_text().splitlines()]
    both = [(memes / row["img"], row["text"]) for row in rows]
    return {
        "both": both,
        "image": [(i, None) for i, _ in both],
        "text": [(None, t) for _, t in both],
    }


@pytest.fixture(scope="session")
def evaluated(meme_run):
    """The probabilities behind evaluate's ensemble lines, by regime."""
    from unisafe_jax.evaluation.scores import score_split
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.runs.metrics import sigmoid

    run = load_run(meme_run)
    ensemble = score_split(run, run.open_store().open_split("test")).ensemble
    return {regime: sigmoid(logits.calibrated) for regime, logits in ensemble.items()}


@pytest.fixture(scope="session")
def server(meme_run, tmp_path_factory):
    """A server without a key. It has no OCR, as `stub_ocr` does not reach a subprocess."""
    with run_server(meme_run, tmp_path_factory.mktemp("open") / "log", "--noocr") as server:
        yield server


@pytest.fixture(scope="session")
def strict_server(meme_run, tmp_path_factory):
    log, limits = tmp_path_factory.mktemp("keyed") / "log", ["--max_queued_posts=2"]
    with run_server(meme_run, log, *limits, UNISAFE_API_KEY=KEY) as server:
        yield server
