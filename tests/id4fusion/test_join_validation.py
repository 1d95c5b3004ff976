"""An unusable --join is refused before any model is loaded."""

from dataclasses import replace

import pytest

from unisafe_jax.id4fusion import member_builder, pipeline
from unisafe_jax.jobs import loading
from unisafe_jax.runs.task import CategoryTask
from unisafe_jax.store.categories import Category


@pytest.fixture
def get_error(cli, memes, meme_run, tmp_path, monkeypatch):
    """Returns a function that applies `changes` to the joined run, and returns finetune's error."""

    def fail_test(*arguments):
        pytest.fail("Encoding or training started.")

    monkeypatch.setattr(pipeline, "export_store", fail_test)
    monkeypatch.setattr(member_builder, "MemberBuilder", fail_test)

    def run_finetune(*flags, **changes):
        joined_run = replace(loading.load_run(meme_run), **changes)
        monkeypatch.setattr(loading, "load_run", lambda *arguments: joined_run)
        path_flags = (f"--data={memes}", f"--out={tmp_path / 'run'}", f"--join={meme_run}")
        error = cli("finetune", *path_flags, *flags, fails=True)
        assert not list(tmp_path.iterdir())
        return error

    return run_finetune


def test_run_without_a_main_task_is_refused(get_error):
    task = CategoryTask.from_category(Category("spam", "spam", ("no", "yes"), is_binary=True))
    assert "predicts only categories" in get_error(tasks=[task])


def test_run_without_an_encoder_is_refused(get_error):
    assert "from an exported store" in get_error(encoder=None)


def test_run_whose_widths_differ_from_its_encoder_is_refused(get_error):
    assert "image vectors of width 5" in get_error(widths=(5, 32))


def test_run_whose_encoder_checksum_changed_is_refused(get_error, meme_run):
    encoder = loading.load_run(meme_run).encoder
    backbones = (replace(encoder.backbones[0], checksum="0"),)
    assert "needs the encoders" in get_error(encoder=replace(encoder, backbones=backbones))


def test_run_that_reads_no_modality_of_the_dev_posts_is_refused(get_error, meme_run):
    task = loading.load_run(meme_run).main_task
    image_only_task = replace(task, models=replace(task.models, widths=(32, 0)))
    assert "reads only image" in get_error("--image_column=none", tasks=[image_only_task])


def test_run_that_trained_on_the_dev_split_is_refused(get_error):
    assert "trained on 100 posts of train" in get_error("--train_split=dev", "--dev_split=train")


def test_error_for_dev_split_none_names_the_flag(get_error):
    assert "Remove --dev_split=none" in get_error("--dev_split=none")
