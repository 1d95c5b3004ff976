"""Stores rows and inline images in temporary files, so that memory use stays small."""

import marshal
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple


class Spool:
    """An append-only list on disk, of values that `marshal` can serialize.

    The file is unlinked, so the operating system frees it even if the process is killed. The class
    is thread-safe: a lock guards the file position.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Item i occupies the bytes from _offsets[i] to _offsets[i + 1].
        self._offsets = array("q", [0])
        self._is_at_end = True
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, value: Any) -> int:
        """Appends `value` and returns its index."""
        content = marshal.dumps(value)
        with self._lock:
            if not self._is_at_end:  # An unconditional seek would flush the buffer for every item.
                self._file.seek(self._offsets[-1])
                self._is_at_end = True
            self._offsets.append(self._offsets[-1] + self._file.write(content))
            return len(self._offsets) - 2

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            start = self._offsets[index]
            self._file.seek(start)
            self._is_at_end = False
            content = self._file.read(self._offsets[index + 1] - start)
        return marshal.loads(content)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


class InlineImage(NamedTuple):
    """An image whose bytes were in the table itself.

    Attributes:
        spool: The spool that holds its bytes.
        spool_index: Its index in `spool`.
        name: The file name that the table recorded, which may be empty.
    """

    spool: Spool
    spool_index: int
    name: str

    def read_bytes(self) -> bytes:
        """Returns the content of the image file."""
        return self.spool[self.spool_index]

    def __str__(self) -> str:
        return self.name or "the embedded image"
