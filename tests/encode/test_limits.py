"""A process with little memory rejects input that far exceeds each documented limit."""

import json
import resource
import struct
import subprocess
import zlib

import pytest
from helpers import build_command_line

GIGABYTE = 2**30


def write_huge_line(directory):
    with (directory / "train.csv").open("wb") as file:
        file.write(b"id,text\n1,")
        file.truncate(4 * GIGABYTE)


def write_long_caption(directory):
    (directory / "train.jsonl").write_text(json.dumps({"text": "a" * 900_000}))


def write_huge_file(directory):
    (directory / "train.csv").write_text("img\na.png")
    with (directory / "a.png").open("wb") as file:
        file.truncate(4 * GIGABYTE)


def write_huge_png_header(directory):
    def encode_png_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = encode_png_chunk(b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (directory / "train.csv").write_text("img\na.png")
    (directory / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_png_chunk(b"IDAT" + zlib.compress(bytes(999)))
    )


@pytest.mark.parametrize(
    ("write_input", "expected_message"),
    [
        (write_huge_line, "line 2: past the limit of 1,000,000 characters"),
        (write_long_caption, "limit of 20,000"),
        (write_huge_file, "limit of 100,000,000"),
        (write_huge_png_header, "limit of 64,000,000 pixels"),
    ],
)
def test_oversized_input_is_rejected_under_a_memory_limit(
    tmp_path, tiny_clip, write_input, expected_message
):
    write_input(tmp_path)
    flags = (f"--data={tmp_path}", f"--out={tmp_path / 'store'}", f"--encoder={tiny_clip}")
    command = build_command_line("export", *flags, "--device=cpu")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2 * GIGABYTE, 2 * GIGABYTE))
        message = process.stderr.read()
    assert process.returncode == 1
    assert expected_message in message
    assert "Traceback" not in message
