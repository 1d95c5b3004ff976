"""The commands as Python functions."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import unisafe_jax
from unisafe_jax import UserError
from unisafe_jax.jobs import export as export_job
from unisafe_jax.jobs.loading import load_run

DOCS = Path(__file__).parents[2] / "docs"
SMALL_MODEL_ARGUMENTS = {"epochs": 4, "batch_size": 32, "hidden_width": 16, "shared_width": 8}


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_documented_examples_run_inside_an_event_loop(
    memes, tiny_clip, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    Path("demo/memes").symlink_to(memes)
    monkeypatch.setattr(
        unisafe_jax,
        "export",
        lambda *paths: export_job.export(*paths, encoder=tiny_clip),
        raising=False,
    )
    study, heads, comparison = extract_examples("python.md")
    Path("my_heads.py").write_text(heads)

    namespace = {}

    async def run_cell(code):
        exec(code, namespace)

    asyncio.run(run_cell(study))
    asyncio.run(run_cell(comparison))
    assert [record["regime"] for record in namespace["gains"]] == ["both", "image", "text"]
    assert min(record["auroc"] for record in namespace["gains"]) > 0.7
    assert "either" in capsys.readouterr().out


def test_documented_custom_head_trains(meme_store, tmp_path):
    heads = tmp_path / "summed.py"
    heads.write_text(*extract_examples("heads.md"))
    (record,) = unisafe_jax.train(
        meme_store, tmp_path / "run", heads=heads, **SMALL_MODEL_ARGUMENTS
    )
    assert (record["variant"], record["diverged"]) == ("summed", False)


def test_train_accepts_presets_and_sequences_and_is_reproducible(store, tmp_path):
    flags = SMALL_MODEL_ARGUMENTS | {
        "preset": "paper",
        "learning_rate": np.array([3e-4, 3e-2]),
        "seeds": range(2),
    }
    records = unisafe_jax.train(store, tmp_path / "run", **flags)
    ranking = [(record["rank"], record["learning_rate"], record["saved"]) for record in records]
    assert ranking == [(1, 3e-2, True), (2, 3e-4, False)]
    history = pd.read_csv(tmp_path / "run/history.csv").query("learning_rate == 0.03")
    assert records[0]["auroc"] == pytest.approx(history.groupby("seed").dev_auroc.max().mean())
    assert json.loads(json.dumps(records)) == records
    assert unisafe_jax.train(store, tmp_path / "run", **flags) == records
    saved_flagfile = tmp_path / "run/train.flags"
    assert unisafe_jax.train(flagfile=saved_flagfile, out=tmp_path / "again") == records


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"epoch": 3}, "Did you mean --epochs"),
        ({"epochs": 2.5}, "takes a whole number"),
        ({"seeds": range(10**12)}, "at most 100000"),
        ({"dropout": [0.1, 2]}, "out of range"),
        ({"overwrite": "maybe"}, "true or false"),
        ({"preset": "papr"}, "Choose from"),
        ({"algin_weight": 1}, "matches no loss term of unisafe"),
        ({"out": None}, "--out is required"),
    ],
)
def test_invalid_argument_raises_user_error(store, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        unisafe_jax.train(store, **{"out": tmp_path / "run"} | flags)


def test_functions_return_what_their_commands_print(cli, meme_run, memes):
    run = f"--run={meme_run}"
    assert unisafe_jax.evaluate(meme_run) == cli("evaluate", run, "--format=jsonl").lines
    assert unisafe_jax.logits(meme_run, regime="text") == cli("logits", run, "--regime=text").lines
    assert unisafe_jax.predict(meme_run, split="dev") == cli("predict", run, "--split=dev").lines


def test_predict_writes_a_file_and_returns_its_records(meme_run, memes, tmp_path, capsys):
    records = unisafe_jax.predict(meme_run, data=memes / "dev.jsonl", out=tmp_path / "scores.csv")
    written_decisions = pd.read_csv(tmp_path / "scores.csv").decision.tolist()
    assert written_decisions == [record["decision"] for record in records]
    assert len(records) == 40
    assert capsys.readouterr().out == ""


def test_logits_give_the_auroc_of_evaluate(meme_run):
    logits = pd.DataFrame(unisafe_jax.logits(meme_run, regime="image"))
    metrics = pd.DataFrame(unisafe_jax.evaluate(meme_run))
    expected = metrics.query("regime == 'image'").dropna(subset="seed").auroc.tolist()
    aurocs = [roc_auc_score(rows.label, rows.logit) for _, rows in logits.groupby("seed")]
    assert aurocs == pytest.approx(expected)
    assert logits.id.iloc[0] == "00141"


def test_missing_rates_0_and_1_match_the_regimes(cli, meme_run):
    aurocs = {
        (record["seed"], record["regime"]): record["auroc"]
        for record in unisafe_jax.evaluate(meme_run)
    }
    for record in unisafe_jax.evaluate(meme_run, missing_rate=[0, 1]):
        if record["missing_rate"] == 0:
            assert record["auroc"] == pytest.approx(aurocs[record["seed"], "both"])
        elif record["missing"] != "either":
            remaining = "text" if record["missing"] == "image" else "image"
            assert record["auroc"] == pytest.approx(aurocs[record["seed"], remaining])
    assert "70% lack either" in cli("evaluate", f"--run={meme_run}", "--missing_rate=0.7").out


def test_finetune_returns_the_test_split_records(finetuned_run):
    records = unisafe_jax.finetune(flagfile=finetuned_run / "finetune.flags", out=finetuned_run)
    assert records == unisafe_jax.evaluate(finetuned_run, split="test")
    assert load_run(finetuned_run).main_task.variant == records[-1]["variant"]


def test_docstring_lists_the_keyword_arguments():
    assert "learning_rate: AdamW's learning rate." in unisafe_jax.train.__doc__


def test_importing_the_jobs_imports_no_numerical_library():
    program = (
        "import sys\n"
        "from unisafe_jax import compare, evaluate, export, finetune, logits, predict\n"
        "from unisafe_jax import report, serve, train\n"
        "print({'jax', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
