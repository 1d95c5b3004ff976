"""Messages about the differences between two job fingerprints."""

from unisafe_jax.files.job_state import describe_differences


def test_differences_use_display_names_instead_of_stored_keys():
    old_job = {"--epochs": 1, "the posts that were sought out": "a", "the split dev": "a"}
    new_job = {"--epochs": 2, "the posts that were sought out": "b", "the split dev": "b"}
    assert describe_differences(old_job, new_job) == [
        "--epochs was 1, and is now 2",
        "the set of model-selected posts changed",
        "the split dev changed",
    ]
