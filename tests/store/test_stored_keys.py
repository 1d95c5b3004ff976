"""The stored spelling of encoder settings and encoding metadata."""

import json

import pytest

from unisafe_jax import UserError
from unisafe_jax.posts.embedding_result import IssueCode
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.encoding_metadata import EncodingMetadata
from unisafe_jax.store.store import open_store

ENCODER_JSON = (
    '{"backbones": [{"name": "hf-hub:a/b", "tag": "", "reads_images": false, "width": 8, '
    '"checksum": "c", "revision": "r"}], "resize": "pad", "image_size": 64, '
    '"long_text": "truncate", "int8": true, "ocr": true}'
)


def test_encoder_settings_round_trip_through_their_stored_form():
    assert json.dumps(EncoderSettings.from_json(json.loads(ENCODER_JSON)).to_json()) == ENCODER_JSON


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        '{"ocr_text": ""}',
        '{"gaps": [{"modality": "text", "reason": "r", "kind": "misread"}], "has_parts": true}',
    ],
)
def test_encoding_metadata_round_trips_through_its_stored_form(text):
    assert json.dumps(EncodingMetadata.from_json(json.loads(text)).to_json()) == text


def test_issue_code_is_restored_from_the_stored_reason_and_is_not_stored():
    reason = "it has letters or signs that no encoder of the run knows"
    entry = {"gaps": [{"modality": "text", "reason": reason, "kind": "skipped"}]}
    metadata = EncodingMetadata.from_json(entry)
    assert [issue.code for issue in metadata.issues] == [IssueCode.UNKNOWN_CHARACTERS]
    assert metadata.to_json() == entry


@pytest.mark.parametrize("encoder", [{"resise": "pad"}, {"backbones": [{"nam": "a"}]}, "ViT-B-32"])
def test_an_invalid_encoder_entry_in_a_manifest_is_refused(store, encoder):
    manifest = {"kind": "store", "format_version": 2, "encoder": encoder}
    (store / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="does not describe an encoder"):
        open_store(store)
